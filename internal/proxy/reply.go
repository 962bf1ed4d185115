package proxy

import (
	"cmp"
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// A replyReader picks out of a reply the little that routing learns from. It
// changes nothing, and what it cannot read stays unknown.
type replyReader struct {
	api prompt.API

	opened     bool   // A chat's first chunk has come, with the role alone.
	generating bool   // The first token has come.
	ended      bool   // The stream's last event has come.
	failure    int    // The status that the engine's error event stands for, or 0.
	chunks     int    // Events that brought a token.
	response   string // The id of a Responses reply.

	// From the reply's usage. Prompt and cached are -1 until reported.
	prompt, cached, output int
}

func newReplyReader(api prompt.API) replyReader { return replyReader{api: api, prompt: -1, cached: -1} }

func (r *replyReader) usage() dispatch.Usage {
	return dispatch.Usage{Prompt: r.prompt, Cached: r.cached, Output: cmp.Or(r.output, r.chunks)}
}

// readEvent reads the data of a server-sent event.
func (r *replyReader) readEvent(data string) {
	if data == "[DONE]" {
		r.ended = true
		return
	}
	token, failed := false, isError(data)
	if failed {
		r.failure = errorStatus(data)
	}
	if r.api != prompt.Responses && r.api != prompt.Messages {
		token = !failed && r.readChunk(data)
	} else {
		// These APIs open a stream before prefill is over, and end it with a typed event.
		kind := gjson.Get(data, "type").Str
		token = strings.HasSuffix(kind, "delta") && kind != "message_delta"
		switch kind {
		case "response.created", "response.queued":
			r.response = strings.Clone(gjson.Get(data, "response.id").Str)
		case "response.completed", "response.incomplete", "message_stop":
			r.ended = true
		case "response.failed", "error":
			r.ended, r.failure = true, errorStatus(data)
		}
	}
	if token {
		r.generating, r.output = true, 0 // An earlier count is out of date.
		r.chunks++
	}
	// Inside generated text the quote would be escaped, so this finds only keys.
	if strings.Contains(data, `_tokens"`) {
		for _, path := range []string{"usage", "response.usage", "message.usage"} {
			r.readUsage(gjson.Get(data, path))
		}
	}
}

// readChunk reports whether a chunk of a chat or a completion brings a token. Its
// text may be empty, as engines send that for special tokens and for parts of a character.
func (r *replyReader) readChunk(data string) bool {
	if strings.Contains(data, `"prompt_progress":`) { // llama.cpp is still prefilling.
		return false
	}
	_, delta, chat := strings.Cut(data, `"delta":`)
	switch {
	case !chat:
		return strings.Contains(data, `"text":`)
	case strings.HasPrefix(strings.TrimLeft(delta, " {"), "}"):
		return gjson.Get(data, "choices.0.token_ids").IsArray()
	case !strings.Contains(delta, `"role":`):
		return true
	}
	for key, value := range gjson.Parse(delta).ForEach {
		if key.Str != "role" && (value.Str != "" || value.IsObject() || value.Get("0").Exists()) {
			return true
		}
	}
	r.opened = true
	return false
}

// readTail reads the usage, if there is any, in a later part of a reply that is too large to hold.
func (r *replyReader) readTail(part []byte) {
	const key = `"usage":`
	if i := strings.LastIndex(view(part), key); i >= 0 && r.api != prompt.Other {
		r.readUsage(gjson.Parse(view(part[i+len(key):])))
	}
}

// readDocument reads an unstreamed reply, or as much of its start as is given.
func (r *replyReader) readDocument(body []byte) {
	if r.api == prompt.Responses {
		r.response = strings.Clone(gjson.Get(view(body), "id").Str)
	}
	if r.api != prompt.Other {
		r.readUsage(gjson.Get(view(body), "usage"))
	}
}

func (r *replyReader) readUsage(usage gjson.Result) {
	if !usage.IsObject() {
		return
	}
	readCount(&r.output, usage, "completion_tokens", "output_tokens")
	readCount(&r.cached, usage, "prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "cache_read_input_tokens")
	if readCount(&r.prompt, usage, "prompt_tokens", "input_tokens") && r.api == prompt.Messages {
		// Anthropic's input_tokens leaves out what was read from the cache or written to it.
		written := 0
		readCount(&written, usage, "cache_creation_input_tokens")
		r.prompt += max(r.cached, 0) + written
	}
}

// readCount sets dst from the first of the paths that holds a plausible count.
func readCount(dst *int, usage gjson.Result, paths ...string) bool {
	for _, path := range paths {
		if v := usage.Get(path); v.Type == gjson.Number && v.Num >= 0 && v.Num < 1<<31 {
			*dst = int(v.Num)
			return true
		}
	}
	return false
}

// view reads bytes as a string without a copy. Nothing cut from it may be kept.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

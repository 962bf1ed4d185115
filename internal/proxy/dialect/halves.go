package dialect

import (
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// When a request is split, some of what its reply should say is known only to the engine that computed the prompt.

// Recount returns a reply, or an event's data, with these counts of the tokens that were read from the cache and
// written to it. A count that is -1, or that the reply lacks, is left alone. It also takes out vLLM's transfer field.
func Recount(api prompt.API, data string, cached, written int) string {
	if strings.Contains(data, `"kv_transfer_params":{`) && gjson.Get(data, "kv_transfer_params").IsObject() {
		data = set(data, "kv_transfer_params", "null")
	}
	if !strings.Contains(data, `"cached_tokens"`) && !strings.Contains(data, `"cache_read_input_tokens"`) {
		return data
	}
	names := [2]string{"prompt_tokens_details.cached_tokens", "prompt_tokens_details.created_cache_tokens"}
	switch api {
	case prompt.Responses:
		names = [2]string{"input_tokens_details.cached_tokens", "input_tokens_details.cache_write_tokens"}
	case prompt.Messages:
		names = [2]string{"cache_read_input_tokens", "cache_creation_input_tokens"}
	}
	for _, path := range []string{"usage", "response.usage", "message.usage"} {
		usage := gjson.Get(data, path)
		if !usage.IsObject() {
			continue
		}
		object, rest := usage.Raw, ReadUsage(api, usage).Prompt
		for i, count := range [2]int{cached, written} {
			if given := gjson.Get(object, names[i]); given.Type == gjson.Number {
				if count < 0 {
					count = int(given.Int())
				}
				count = max(min(count, rest), 0)
				object, rest = set(object, names[i], strconv.Itoa(count)), rest-count
			}
		}
		if api == prompt.Messages { // Its input_tokens leaves those out.
			object = set(object, "input_tokens", strconv.Itoa(rest))
		}
		if rest >= 0 && object != usage.Raw {
			data = set(data, path, object)
		}
	}
	return data
}

// An Echo has the log probabilities of a completion's prompts that are still to be given to the client.
type Echo struct {
	// prompts has each choice's logprobs in the prefiller's reply, by its index. Each list there ends with output entries of its own.
	prompts map[int64]gjson.Result
	output  int
	// generation says that the reply is that of /generate, and prompts has each meta_info.
	generation bool
}

// NewEcho reads a prefiller's reply to a completion, whose memory it shares.
func NewEcho(reply string) *Echo {
	e := &Echo{prompts: map[int64]gjson.Result{}, output: 1}
	for i, one := range gjson.Parse(reply).Array() { // An object passes for a list of itself.
		if meta := one.Get("meta_info"); meta.IsObject() {
			e.prompts[int64(i)], e.generation = meta, true
		}
	}
	if count := gjson.Get(reply, "usage.completion_tokens"); count.Raw == "0" {
		e.output = 0
	}
	for _, choice := range gjson.Get(reply, "choices").ForEach {
		if logprobs := choice.Get("logprobs"); logprobs.IsObject() {
			e.prompts[choice.Get("index").Int()] = logprobs
		}
	}
	return e
}

// Mend returns the decoder's reply, or one of its chunks, with the prompt's entries before the first of each choice.
func (e *Echo) Mend(data string) string {
	if len(e.prompts) == 0 {
		return data
	}
	if e.generation {
		return e.mendGeneration(data)
	}
	var mended []byte
	copied := 0
	for _, choice := range gjson.Get(data, "choices").ForEach {
		index := choice.Get("index").Int()
		before, due := e.prompts[index]
		if !due {
			continue
		}
		delete(e.prompts, index)
		if own := choice.Get("logprobs"); own.Index > copied && own.Index+len(own.Raw) <= len(data) {
			mended = e.appendJoined(append(mended, data[copied:own.Index]...), before, own)
			copied = own.Index + len(own.Raw)
		}
	}
	if mended == nil {
		return data
	}
	return string(append(mended, data[copied:]...))
}

// appendJoined appends an object each of whose lists has the prefiller's entries for the prompt, and then the decoder's own.
func (e *Echo) appendJoined(dst []byte, before, own gjson.Result) []byte {
	comma := func() {
		if last := dst[len(dst)-1]; last != '{' && last != '[' {
			dst = append(dst, ',')
		}
	}
	dst = append(dst, '{')
	for key, list := range before.ForEach {
		if !list.IsArray() {
			continue
		}
		comma()
		dst = append(append(dst, key.Raw...), ":["...)
		entries := list.Array()
		entries = entries[:max(len(entries)-e.output, 0)]
		if after := own.Get(gjson.Escape(key.Str)); after.IsArray() {
			entries = append(entries, after.Array()...)
		}
		for _, entry := range entries {
			comma()
			dst = append(dst, entry.Raw...)
		}
		dst = append(dst, ']')
	}
	return append(dst, '}')
}

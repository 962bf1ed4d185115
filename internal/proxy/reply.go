package proxy

import (
	"cmp"
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// A replyReader picks out of a reply the little that routing learns from. It
// changes nothing, and what it cannot read stays unknown.
type replyReader struct {
	dialect.Reader
	tally
	endpoint *endpoint
}

type tally struct {
	heard      bool   // An event other than a ping has come.
	opened     bool   // A chat's first chunk has come, with the role alone.
	generating bool   // The first token has come.
	ended      bool   // The stream's last event has come.
	failure    int    // The status that the engine's error event stands for, or 0.
	chunks     int    // Events that brought a token.
	response   string // The id of a Responses reply.

	// From the reply's usage. Prompt and cached are -1 until reported.
	prompt, cached, output int
}

func newReplyReader(e *endpoint) replyReader {
	// Nothing is known of the events that an unknown route owes.
	return replyReader{dialect.Reader{API: e.api}, tally{prompt: -1, cached: -1, heard: e.is(unknown)}, e}
}

func (r *replyReader) usage() dispatch.Usage {
	return dispatch.Usage{Prompt: r.prompt, Cached: r.cached, Output: cmp.Or(r.output, r.chunks)}
}

func (t *tally) note(e *dialect.Event) {
	t.heard, t.opened, t.ended = t.heard || !e.Ping, t.opened || e.Role, t.ended || e.Last
	t.failure = cmp.Or(e.Failure, t.failure)
	if e.Response != "" {
		t.response = strings.Clone(e.Response)
	}
	if e.Token {
		t.generating, t.output = true, 0 // An earlier count is out of date.
		t.chunks++
	}
	if e.Usage != nil {
		t.noteUsage(*e.Usage)
	}
}

func (t *tally) noteUsage(u dialect.Usage) {
	if u.Output >= 0 {
		t.output = u.Output
	}
	if u.Cached >= 0 {
		t.cached = u.Cached
	}
	if u.Prompt >= 0 {
		t.prompt = u.Prompt
	}
}

// readTail reads the usage, if there is any, in a later part of a reply that is too large to hold.
func (r *replyReader) readTail(part []byte) {
	key := `"usage":`
	if r.API == prompt.Generate {
		key = `"meta_info":`
	}
	if i := strings.LastIndex(view(part), key); i >= 0 && r.endpoint.counts() {
		r.readUsage(gjson.Parse(view(part[i+len(key):])))
	}
}

// readDocument reads an unstreamed reply, or as much of its start as is given.
func (r *replyReader) readDocument(body []byte) {
	if r.API == prompt.Responses {
		r.response = strings.Clone(gjson.Get(view(body), "id").Str)
	}
	if r.endpoint.counts() {
		r.noteUsage(dialect.FindUsage(r.API, view(body)))
	}
	if r.endpoint.is(audio) && r.output == 0 { // Engines count seconds of sound there, and not tokens.
		const bytesPerToken = 4
		text := view(body)
		if field := gjson.Get(text, "text"); field.Exists() {
			text = field.Str
		}
		r.output = (len(text) + bytesPerToken - 1) / bytesPerToken
	}
}

func (r *replyReader) readUsage(usage gjson.Result) {
	if usage.IsObject() {
		r.noteUsage(dialect.ReadUsage(r.API, usage))
	}
}

// view reads bytes as a string without a copy. Nothing cut from it may be kept.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

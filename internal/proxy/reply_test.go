package proxy

import (
	"bytes"
	"strconv"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

var streams = []struct {
	events string
	api    prompt.API
	want   tally
}{
	{
		`data: {"choices":[{"delta":{"role":"assistant","content":null}}],"prompt_progress":{"total":9}}` + "\n\n" + `data: {"choices": [{"delta": {}}]}` + "\n\n" +
			`data: {"choices":[]}` + "\n\n" + `data: {"type":"ping"}` + "\n\n",
		prompt.Chat, tally{heard: true, prompt: -1, cached: -1},
	},
	{
		`data: {"choices":[{"delta":{"role":"assistant","content":"","tool_calls":[]}}]}` + "\n\n",
		prompt.Chat, tally{heard: true, opened: true, prompt: -1, cached: -1},
	},
	{
		`data: {"error":null,"choices":[{"delta":{"role":"assistant","content":"a"}}]}` + "\n\n" + `data: {"choices":[{"delta":{"content":""}}]}` + "\n\n" +
			`data: {"choices":[{"delta":{"role":null,"tool_calls":[{"index":0}]}}]}` + "\n\n" + `data: {"choices":[{"delta":{},"token_ids":[7]}]}` + "\n\n",
		prompt.Chat, tally{heard: true, generating: true, chunks: 4, prompt: -1, cached: -1},
	},
	{
		": ping\n\n" + `data: {"choices":[{"delta":{"content":"\"usage\":{\"prompt_tokens\":9}"}}],"usage":null}` + "\n\n",
		prompt.Chat, tally{heard: true, generating: true, chunks: 1, prompt: -1, cached: -1},
	},
	{
		`data:{"usage":{"prompt_tokens":90,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":64}}}` + "\r\n\r\ndata: [DONE]\r\n\r\n",
		prompt.Chat, tally{heard: true, ended: true, prompt: 90, cached: 64, output: 7},
	},
	{
		`data: {"usage":{"prompt_tokens":-1e99,"completion_tokens":"7","prompt_tokens_details":null}}` + "\n\n",
		prompt.Completion, tally{heard: true, prompt: -1, cached: -1},
	},
	{
		"event: response.created\n" + `data: {"response":{"id":"resp_1","max_output_tokens":5,"usage":null},"type":"response.created"}` + "\n\n",
		prompt.Responses, tally{heard: true, response: "resp_1", prompt: -1, cached: -1},
	},
	{
		`data: {"type":"message_start","message":{"usage":{"input_tokens":10,"cache_read_input_tokens":64,"cache_creation_input_tokens":16}}}` + "\n\n" +
			`data: {"type":"content_block_delta"}` + "\n\n" + `data: {"type":"message_stop"}` + "\n\n",
		prompt.Messages, tally{heard: true, generating: true, ended: true, chunks: 1, prompt: 90, cached: 64},
	},
}

func readEvents(r *replyReader, events []byte) (joined []byte) {
	for len(events) > 0 {
		event, data := dialect.FirstEvent(events)
		joined, events = append(joined, event...), events[len(event):]
		r.note(r.Read(data))
	}
	return joined
}

func TestReplyReader(t *testing.T) {
	for _, c := range streams {
		got := newReplyReader(&endpoint{api: c.api})
		if readEvents(&got, []byte(c.events)); got.tally != c.want {
			t.Errorf("%q: got %+v, want %+v", c.events, got.tally, c.want)
		}
	}
}

func FuzzReply(f *testing.F) {
	for _, c := range streams {
		f.Add([]byte(c.events), uint8(c.api))
	}
	f.Fuzz(func(t *testing.T, data []byte, api uint8) {
		n := dialect.WholeEvents(data)
		want := 0
		for _, blank := range []string{"\n\n", "\n\r\n"} {
			if i := bytes.LastIndex(data, []byte(blank)); i >= 0 {
				want = max(want, i+len(blank))
			}
		}
		if n != want {
			t.Fatalf("wholeEvents(%q) = %d, want %d", data, n, want)
		}
		before, r := bytes.Clone(data), newReplyReader(&endpoint{api: prompt.API(api % 9)})
		if !bytes.Equal(readEvents(&r, data), data) {
			t.Fatalf("the events of %q do not add up to it", data)
		}
		r.readDocument(data)
		r.readTail(data)
		if !bytes.Equal(before, data) || r.output < 0 || r.cached < -1 || r.prompt < -1 {
			t.Fatalf("reading %q gave %+v", before, r)
		}
	})
}

func TestHoldersAreBounded(t *testing.T) {
	h := newHolders(nil)
	const total = 3*holdersPerGeneration + 1
	for i := range total {
		h.put(strconv.Itoa(i), holder{worker: "a"})
	}
	_, oldest := h.get("0")
	_, recent := h.get(strconv.Itoa(total - holdersPerGeneration))
	if size := len(h.young) + len(h.old); size > 2*holdersPerGeneration || oldest || !recent {
		t.Errorf("%d entries; oldest kept: %v; recent kept: %v", size, oldest, recent)
	}
}

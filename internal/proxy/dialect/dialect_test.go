package dialect

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// A recording is a real engine's stream. scripts/engines remakes them.
type recording struct {
	name   string
	api    prompt.API
	events []string // The data of each.
}

func recordings(tb testing.TB) (all []recording) {
	paths, _ := filepath.Glob("testdata/*.sse")
	for _, path := range paths {
		stream, err := os.ReadFile(path)
		if err != nil {
			tb.Fatal(err)
		}
		for api := range prompt.Embeddings {
			if strings.Contains(path, "-"+api.String()) {
				all = append(all, recording{filepath.Base(path), api, split(stream)})
			}
		}
	}
	if len(all) == 0 {
		tb.Fatal("there are no recordings")
	}
	return all
}

func split(stream []byte) (events []string) {
	for len(stream) > 0 {
		event, data := FirstEvent(stream)
		stream, events = stream[len(event):], append(events, data)
	}
	return events
}

// summary reads a whole stream, and says what a client makes of it.
func summary(t *testing.T, api prompt.API, events []string) string {
	reader, reply, usage, sequence := Reader{API: api}, Reply{API: api}, Usage{}, 0
	for i, data := range events {
		e := reader.Read(data)
		if e.Unread || e.Last != (i == len(events)-1) || !e.Ping && data != "[DONE]" && !gjson.Valid(data) {
			t.Fatalf("event %d is %s, which reads as %+v", i, data, e)
		}
		if sequence++; api == prompt.Responses && e.sequence != sequence {
			t.Fatalf("event %d is %s", i, data)
		}
		if reply.Note(e); e.Usage != nil {
			usage = *e.Usage
		}
	}
	text := fmt.Sprintln(reply.finish, usage.Prompt, usage.Output, reader.open)
	for _, b := range reply.blocks {
		text += fmt.Sprintf("%d %s %s %s %t %q\n", b.Kind, b.ID, b.Namespace, b.Name, b.Custom, b.Text)
	}
	if api == prompt.Responses {
		for _, item := range gjson.Get(events[len(events)-1], "response.output").Array() {
			text += item.Get("[type,call_id,name,arguments,input,content.#.text]").Raw + "\n"
		}
	}
	return text
}

// Wherever a stream can be sent up to, writing the rest of it gives what its engine did.
func TestARecordingIsWrittenOnFromEveryEvent(t *testing.T) {
	for _, c := range recordings(t) {
		t.Run(c.name, func(t *testing.T) {
			want, cuts := summary(t, c.api, c.events), 0
			for cut := range c.events {
				reader, reply := Reader{API: c.api}, Reply{API: c.api, WantsUsage: strings.Contains(c.events[len(c.events)-2], `"choices":[]`)}
				for _, data := range c.events[:cut] {
					reply.Note(reader.Read(data))
				}
				if reply.Sent(); cut == 0 || reply.Obstacle() != nil || reply.Whole() {
					continue
				}
				var rest []byte
				var usage *Usage
				for _, data := range c.events[cut:] {
					e := *reader.Read(data)
					if e.Usage != nil {
						usage, e.Usage = e.Usage.Kept(), nil
					}
					if len(e.Deltas) > 0 || e.Finish != "" {
						rest, _ = reply.Write(rest, &e)
					}
				}
				cuts++
				if got := summary(t, c.api, append(c.events[:cut:cut], split(reply.End(rest, Stopped, usage))...)); got != want {
					t.Fatalf("from event %d: got\n%swant\n%s", cut, got, want)
				}
			}
			if cuts < len(c.events)/2 {
				t.Errorf("only %d of %d events can be followed", cuts, len(c.events))
			}
		})
	}
}

func TestWhatIsNotUnderstoodIsSaidToBe(t *testing.T) {
	const text, item = `{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}`, `{"type":"response.output_item.added","item":{"type":"message"}}`
	for api, streams := range map[prompt.API][][]string{
		prompt.Chat: {
			{`{"choices":[{"delta":{"content":"a"}}`}, {`{"choices":[{"delta":{"refusal":"no"}}]}`}, {`{"choices":[{"delta":{"content":["a"]}}]}`},
			{`{"choices":[{"index":0,"delta":{"content":"a"}}]}`, `{"choices":[{"index":1,"delta":{"content":"a"}}]}`},
			{`{"choices":[{"delta":{"tool_calls":[{"id":"a","function":{"name":"f"}}]}}]}`, `{"choices":[{"delta":{"tool_calls":[{"id":"b","function":{"name":"f"}}]}}]}`},
		},
		prompt.Messages: {
			{`{"type":"content_block_start","index":0,"content_block":{"type":"redacted_thinking"}}`}, {`{"type":"new"}`}, {text, text},
			{text, `{"type":"content_block_delta","index":1,"delta":{"type":"text_delta","text":"a"}}`},
			{text, `{"type":"content_block_delta","index":0,"delta":{"type":"citations_delta"}}`},
		},
		prompt.Responses: {
			{`{"type":"response.output_item.added","item":{"type":"web_search_call"}}`}, {item, item}, {item, `{"type":"response.refusal.delta","delta":"no"}`},
			{item, `{"type":"response.output_text.delta","content_index":1,"delta":"a"}`}, {item, `{"type":"response.reasoning_text.delta","delta":"a"}`},
		},
	} {
		for _, events := range streams {
			reader := Reader{API: api}
			for i, data := range events {
				if got := reader.Read(data).Unread; got != (i == len(events)-1) {
					t.Errorf("event %d of %s is unread: %t", i, events, got)
				}
			}
		}
	}
}

func TestAnAbortIsNoEnd(t *testing.T) {
	for api, events := range map[prompt.API][]string{
		prompt.Chat:      {`{"choices":[{"delta":{},"finish_reason":"abort"}]}`},
		prompt.Messages:  {`{"type":"message_delta","delta":{"stop_reason":null}}`, `{"type":"message_stop"}`},
		prompt.Responses: {`{"type":"response.completed","response":{"status":"cancelled"}}`},
	} {
		reader := Reader{API: api}
		for i, data := range events {
			if got := reader.Read(data).Aborted; got != (i == len(events)-1) {
				t.Errorf("%s is an abort: %t", data, got)
			}
		}
	}
}

// A pattern never changes what an event says, and whatever is read can be written as JSON.
func FuzzReader(f *testing.F) {
	for _, c := range recordings(f) {
		f.Add(strings.Join(append(c.events[:8:8], c.events[len(c.events)-12:len(c.events)-1]...), "\n"), uint8(c.api))
	}
	f.Fuzz(func(t *testing.T, stream string, n uint8) {
		api := prompt.API(n % 4)
		quick, slow, reply := Reader{API: api}, Reader{API: api}, Reply{API: api}
		for data := range strings.SplitSeq(stream, "\n") {
			slow.pattern.known = false
			got, want := *quick.Read(data), *slow.Read(data)
			for i := range min(len(got.Deltas), len(want.Deltas)) {
				got.Deltas[i].Text, want.Deltas[i].Text = prompt.Quote(got.Deltas[i].Text), prompt.Quote(want.Deltas[i].Text)
			}
			if !reflect.DeepEqual(got, want) {
				t.Fatalf("%s reads as %+v, want %+v", data, got, want)
			}
			if reply.Note(&want); reply.Fluent() {
				reply.Sent()
			}
		}
		if reply.Rewind(); reply.Obstacle() != nil || reply.head == "" {
			return
		}
		events, _ := reply.Write(nil, &Event{Deltas: []Delta{{Text: "more"}}})
		for _, data := range split(reply.End(events, Stopped, nil)) {
			if data != "[DONE]" && !gjson.Valid(data) {
				t.Fatalf("it was ended with %s", data)
			}
		}
	})
}

func BenchmarkNote(b *testing.B) {
	for _, c := range recordings(b) {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				reader, reply := Reader{API: c.api}, Reply{API: c.api}
				for _, data := range c.events {
					reply.Note(reader.Read(data))
					reply.Sent()
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*len(c.events)), "ns/event")
		})
	}
}

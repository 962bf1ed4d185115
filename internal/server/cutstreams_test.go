package server_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"hash/maphash"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

var cutEvery = flag.Int("cut-every", 16, "events between two cuts of a recorded stream; 1 is too slow for the race detector")

// TestCutsOfRecordedStreams gives the official SDKs what the router makes of each cut.
// They must get the undisturbed reply. Only a sampled one that moves to an old engine may end with an error.
func TestCutsOfRecordedStreams(t *testing.T) {
	t.Parallel()
	python, codec := testenv.Python(t), qwen3Codec(t)
	saved := savedStreams{folder: t.TempDir(), seed: maphash.MakeSeed()}
	var cuts []*streamCut
	for _, kind := range []engine.Kind{engine.VLLM, engine.SGLang} {
		cuts = append(cuts, newStandIn(t, kind, codec).sweep(&saved)...)
	}

	accumulate := exec.Command(python, "testdata/accumulate.py", saved.folder, "--join")
	accumulate.Stderr = os.Stderr
	var results map[string]struct {
		Error  string
		Faults []string
	}
	if out, err := accumulate.Output(); err != nil || json.Unmarshal(out, &results) != nil {
		t.Fatalf("accumulate.py: %v\n%.1000s", err, out)
	}
	// Faults of one sort are reported together, with the first of them.
	points, examples, ended := map[string][]int{}, map[string]string{}, 0
	for _, c := range cuts {
		got, judged := results[c.file]
		faults := slices.Clone(got.Faults)
		if !judged {
			faults = append(faults, "no result")
		}
		if got.Error != "" {
			if ended++; !c.old || !c.sampled {
				faults = append(faults, "error: "+got.Error)
			}
		}
		for _, fault := range faults {
			sort, _, _ := strings.Cut(fault, " ")
			key := fmt.Sprintf("%s (sampled %t, old engine %t), %s", c.name, c.sampled, c.old, sort)
			points[key], examples[key] = append(points[key], c.events), cmp.Or(examples[key], fault)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(points)) {
		t.Errorf("%s %d cuts, first after %v events\n%s", key, len(points[key]), points[key][:min(len(points[key]), 8)], examples[key])
	}
	t.Logf("of %d cuts, %d ended with an error", len(cuts), ended)
}

// savedStreams keeps one file for each distinct stream of a request, as testdata/accumulate.py wants them.
type savedStreams struct {
	folder string
	seed   maphash.Seed
	names  sync.Map
}

func (s *savedStreams) save(t *testing.T, r *recording, stream string) (name string) {
	return s.saveAs(t, r, strconv.FormatUint(maphash.String(s.seed, stream), 16), stream)
}

func (s *savedStreams) saveAs(t *testing.T, r *recording, name, stream string) string {
	name = r.name + "." + r.api + "/" + name
	if _, known := s.names.LoadOrStore(name, true); !known {
		path := filepath.Join(s.folder, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(stream), 0o600)); err != nil {
			t.Error(err)
		}
	}
	return name
}

func qwen3Codec(t *testing.T) *prompt.Codec {
	source, folder := testenv.Tokenizer(t, "qwen3"), t.TempDir()
	if err := errors.Join(
		os.Symlink(filepath.Join(source, "tokenizer.json"), filepath.Join(folder, "tokenizer.json")),
		os.Symlink(filepath.Join(source, "tokenizer_config.json"), filepath.Join(folder, "tokenizer_config.json")),
		os.Symlink(testenv.Installed(t, "templates", "qwen3.jinja"), filepath.Join(folder, templateFile)),
	); err != nil {
		t.Fatal(err)
	}
	return load(t, folder)
}

// A recording is a stream of a real engine, from scripts/engines/record_streams.py.
type recording struct {
	name, api, request string
	stream             []string
	again              string // The same with other ids.
	prompt             []uint32
}

// A streamCut is one request, whose first engine breaks off after so many events.
type streamCut struct {
	*recording
	events  int
	sampled bool
	// old says that the next engines ignore a chat's tokens and continue_final_message.
	old   bool
	begun atomic.Bool
	file  string
}

// A standIn answers as the recorded engine would, as any number of workers.
type standIn struct {
	t          *testing.T
	kind       engine.Kind
	codec      *prompt.Codec // Under the engine's rules.
	given      *prompt.Codec
	recordings map[string]*recording
	cuts       []*streamCut
	// chat and completion are the two replies of the model.
	chat, completion *writtenReply
}

var (
	recordedAPIs     = map[string]prompt.API{"chat": prompt.Chat, "completions": prompt.Completion, "messages": prompt.Messages, "responses": prompt.Responses}
	recordedVersions = map[engine.Kind]string{engine.VLLM: "0.32.0", engine.SGLang: "1.0.1"}
	recordedIDs      = regexp.MustCompile(`("(?:id|item_id|call_id)":"[^"]*)[^"]{4}"`)
)

func routeOf(api string) string { return "/v1/" + strings.Replace(api, "chat", "chat/completions", 1) }

func newStandIn(t *testing.T, kind engine.Kind, codec *prompt.Codec) *standIn {
	s := &standIn{t: t, kind: kind, given: codec, codec: codec.Under(kind.Rules(recordedVersions[kind])), recordings: map[string]*recording{}}
	for _, name := range []string{"chat", "chat-usage", "completions", "messages", "responses", "responses-custom"} {
		r := &recording{name: string(kind) + "-qwen3-" + name}
		path := filepath.Join("..", "proxy", "dialect", "testdata", r.name)
		request, err := os.ReadFile(path + ".json")
		stream, err2 := os.ReadFile(path + ".sse")
		if err := errors.Join(err, err2); err != nil {
			t.Fatal(err)
		}
		r.api, _, _ = strings.Cut(name, "-")
		r.request, r.again = string(request), recordedIDs.ReplaceAllString(string(stream), `${1}anew"`)
		r.stream = slices.DeleteFunc(strings.SplitAfter(string(stream), "\n\n"), func(event string) bool { return event == "" })
		r.prompt = s.tokens(recordedAPIs[r.api], request)
		s.recordings[name] = r
		for n := range 4 * len(r.stream) {
			c := &streamCut{recording: r, events: n / 4, sampled: n&1 != 0, old: n&2 != 0}
			if (c.events+5*(n%4)+len(s.recordings))%max(*cutEvery, 1) == 0 { // The cases take turns.
				s.cuts = append(s.cuts, c)
			}
		}
	}
	s.chat, s.completion = s.written(s.recordings["chat-usage"]), s.written(s.recordings["completions"])
	return s
}

func (s *standIn) tokens(api prompt.API, body []byte) (tokens []uint32) {
	r, err := prompt.Parse(api, body)
	if err == nil {
		tokens, err = s.codec.Tokens(nil, r)
	}
	if err != nil {
		s.t.Errorf("%v: %s", err, body)
	}
	return tokens
}

const cutHeader = "X-Cut"

// sweep sends every cut through a router.
func (s *standIn) sweep(saved *savedStreams) []*streamCut {
	// A mock describes the engine and tokenizes for it.
	_, mocks := startMocks(s.t, 1, mock.Config{Engine: mock.Engine(s.kind), Version: recordedVersions[s.kind], Model: "qwen3", Codec: s.given, NoEvents: true, NoRender: true})
	target, _ := url.Parse(mocks[0])
	describe, transport := httputil.NewSingleHostReverseProxy(target), &http.Transport{}
	describe.Transport = transport
	s.t.Cleanup(transport.CloseIdleConnections)
	var workers []string
	for range 2 {
		worker := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if n, err := strconv.Atoi(r.Header.Get(cutHeader)); err == nil {
				s.answer(w, r, s.cuts[n])
			} else {
				describe.ServeHTTP(w, r)
			}
		}))
		s.t.Cleanup(worker.Close)
		workers = append(workers, worker.URL)
	}
	r := start(s.t, workers, giving(s.given), func(c *server.Config) { c.Proxy.UsageSample = 0 })
	for _, recorded := range s.recordings {
		saved.saveAs(s.t, recorded, "calm", strings.Join(recorded.stream, ""))
	}
	var next atomic.Int64
	var clients sync.WaitGroup
	for range 4 {
		clients.Go(func() {
			for n := int(next.Add(1)) - 1; n < len(s.cuts); n = int(next.Add(1)) - 1 {
				c, body := s.cuts[n], s.cuts[n].request
				if c.sampled {
					body, _ = sjson.Set(body, "temperature", 0.7)
				}
				body, _ = sjson.Set(body, "user", strconv.Itoa(n)) // Or all would count as one request that kills engines.
				c.file = saved.save(s.t, c.recording, r.ok(routeOf(c.api), body, cutHeader, strconv.Itoa(n)).body)
			}
		})
	}
	clients.Wait()
	return s.cuts
}

func (s *standIn) answer(w http.ResponseWriter, r *http.Request, c *streamCut) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", "text/event-stream")
	if !c.begun.Swap(true) {
		_, _ = io.WriteString(w, strings.Join(c.stream[:c.events], ""))
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	}
	request := gjson.ParseBytes(body)
	var tokens []uint32
	reply := s.chat
	switch r.URL.Path {
	case routeOf("chat"):
		field := map[engine.Kind]string{engine.VLLM: "kv_transfer_params.prompt_token_ids", engine.SGLang: "input_ids"}[s.kind]
		if c.old {
			body, _ = sjson.DeleteBytes(body, "continue_final_message")
			body, _ = sjson.DeleteBytes(body, "add_generation_prompt")
		} else if ids := request.Get(field); ids.Exists() {
			_ = json.Unmarshal([]byte(ids.Raw), &tokens)
		}
		if tokens == nil {
			tokens = s.tokens(prompt.Chat, body)
		}
	case routeOf("completions"):
		tokens, reply = s.tokens(prompt.Completion, body), s.completion
		if c.api != "completions" {
			_, _ = w.Write(s.thinkOn(request, c.prompt, tokens))
			return
		}
	default:
		if r.URL.Path != routeOf(c.api) || !slices.Equal(s.tokens(recordedAPIs[c.api], body), c.prompt) {
			s.t.Errorf("%s was sent again to %s as %s", c.name, r.URL.Path, body)
		}
		_, _ = io.WriteString(w, c.again)
		return
	}
	_, _ = w.Write(s.goOn(reply, request, c.prompt, tokens))
}

// A writtenReply is a recorded chat or completion, with the tokens that the model wrote.
type writtenReply struct {
	tokens []uint32
	ends   []int // Where each token ends in the text.
	// thought is how many tokens there are up to the end of the reasoning, and said how many come before the calls.
	thought, said int
	chunks        []writtenChunk
	usage         string // The chunk that has it.
}

// A writtenChunk has a text that ends at an offset, or else a role, a part of a call or a finish.
type writtenChunk struct {
	data, path, text string
	end              int
}

func (s *standIn) written(r *recording) *writtenReply {
	w, text, calls := &writtenReply{}, "", ""
	if r.api == "chat" {
		text = "<think>"
	}
	for event := range strings.SplitSeq(strings.TrimSuffix(r.again, "\n\ndata: [DONE]\n\n"), "\n\n") {
		c := writtenChunk{data: strings.TrimPrefix(event, "data: ")}
		if !gjson.Get(c.data, "choices.0").Exists() {
			w.usage = c.data
			continue
		}
		for _, call := range gjson.Get(c.data, "choices.0.delta.tool_calls.#.function").Array() {
			if name := call.Get("name").Str; name != "" {
				calls += fmt.Sprintf("}\n</tool_call>\n<tool_call>\n{\"name\": %q, \"arguments\": ", name)
			}
			calls += call.Get("arguments").Str
		}
		for _, field := range []string{"delta.reasoning", "delta.reasoning_content", "delta.content", "text"} {
			if piece := gjson.Get(c.data, "choices.0."+field).Str; piece != "" {
				if c.path != "" {
					s.t.Fatalf("%s has an event with two texts: record it again", r.name)
				}
				if field == "delta.content" && !strings.Contains(text, "</think>") {
					text += "</think>"
				}
				text += piece
				c.path, c.text, c.end = "choices.0."+field, piece, len(text)
			}
		}
		w.chunks = append(w.chunks, c)
	}
	tokenizer := s.codec.Tokenizer()
	count := func(text string) int { return len(tokenizer.Append(nil, []byte(text))) }
	w.thought, w.said = count(text[:strings.Index(text, "</think>")])+1, count(text)
	if calls != "" {
		text += strings.TrimPrefix(calls, "}\n</tool_call>\n") + "}\n</tool_call>"
	}
	w.tokens = tokenizer.Append(nil, []byte(text+"<|im_end|>"))
	for n := range w.tokens {
		w.ends = append(w.ends, len(tokenizer.AppendText(nil, w.tokens[:n+1])))
	}
	usage := gjson.Get(w.usage, "usage")
	if int(usage.Get("completion_tokens").Int()) != len(w.tokens) || int(usage.Get("prompt_tokens").Int()) != len(r.prompt) {
		s.t.Fatalf("%s has the usage %s, but %d and %d tokens", r.name, usage, len(r.prompt), len(w.tokens))
	}
	return w
}

// goOn streams the rest of a reply, if the tokens are the first prompt and a start of that reply. Otherwise it streams other text.
func (s *standIn) goOn(w *writtenReply, request gjson.Result, first, tokens []uint32) []byte {
	given, from, isChat := len(tokens)-len(first), 0, w == s.chat
	right := given >= 0 && given <= w.said && slices.Equal(tokens, slices.Concat(first, w.tokens[:given]))
	if !right { // The other text is still of the kind that the prompt leaves open.
		if given = 0; isChat && slices.Contains(tokens, w.tokens[w.thought-1]) {
			given = w.thought
		}
	}
	if given > 0 {
		from = w.ends[given-1]
	}
	if tools := request.Get("tools.#.function.name").Raw; isChat && (!strings.Contains(tools, `"weather__forecast"`) || !strings.Contains(tools, `"apply_patch"`) || request.Get("tool_choice").Str == "none") {
		right = false
	}
	var out bytes.Buffer
	write := func(data string, upTo int, withUsage bool) {
		if withUsage {
			data, _ = sjson.SetRaw(data, "usage", s.usage(w, len(tokens), given, upTo))
		}
		out.WriteString("data: " + data + "\n\n")
	}
	wantsUsage := request.Get("stream_options.include_usage").Bool()
	continuous := wantsUsage && request.Get("stream_options.continuous_usage_stats").Bool()
	// SGLang's parser does not read the prompt, so it takes all for reasoning until it sees the end of that.
	misparsed := s.kind == engine.SGLang && isChat && (given >= w.thought) != (request.Get("separate_reasoning").Raw == "false")
	upTo := given
	for n, c := range w.chunks {
		last := n == len(w.chunks)-1
		switch start := c.end - len(c.text); {
		case c.path == "":
		case c.end <= from && !last:
			continue
		case !right || misparsed:
			c.data, _ = sjson.Set(c.data, c.path, " wrong")
		case start < from:
			c.data, _ = sjson.Set(c.data, c.path, c.text[min(from-start, len(c.text)):])
		}
		if last {
			upTo = len(w.tokens)
		} else if c.path != "" {
			upTo, _ = slices.BinarySearch(w.ends, c.end+1)
		} else if n > 0 {
			upTo++
		}
		write(c.data, upTo, continuous && (s.kind == engine.VLLM || !isChat || n > 0 && !last))
	}
	if wantsUsage {
		write(w.usage, len(w.tokens), true)
	}
	out.WriteString("data: [DONE]\n\n")
	return out.Bytes()
}

// thinkOn streams a completion that goes on with the chat's reply, up to one of the request's stop tokens.
func (s *standIn) thinkOn(request gjson.Result, first, tokens []uint32) (out []byte) {
	given := min(max(len(tokens)-len(first), 0), len(s.chat.tokens))
	right := slices.Equal(tokens, slices.Concat(first, s.chat.tokens[:given]))
	for n, token := range s.chat.tokens[given:] {
		text, end := string(s.codec.Tokenizer().AppendText(nil, []uint32{token})), ""
		if request.Get(fmt.Sprintf("stop_token_ids.#(==%d)", token)).Exists() {
			text, end = "", fmt.Sprintf(`,"finish_reason":"stop","stop_reason":%d`, token)
		} else if !right {
			text = " wrong"
		}
		out = fmt.Appendf(out, `data: {"choices":[{"index":0,"text":%s%s}],"usage":%s}`+"\n\n", prompt.Quote(text), end, s.usage(s.completion, len(tokens), 0, n+1))
		if end != "" {
			break
		}
	}
	return append(out, "data: [DONE]\n\n"...)
}

// usage counts as the real engine does. Both take text for reasoning if the prompt has the end of that.
func (s *standIn) usage(w *writtenReply, promptTokens, given, upTo int) string {
	counts := fmt.Sprintf(`"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d`, promptTokens, upTo-given, promptTokens+upTo-given)
	from, to := given, w.thought
	switch {
	case w != s.chat && s.kind == engine.VLLM:
		return "{" + counts + "}"
	case w != s.chat:
		to = 0
	case s.kind == engine.VLLM && given < w.thought: // It leaves the markers out.
		from, to = max(given, 1), w.thought-1
	case s.kind == engine.VLLM:
		to = w.said
	case given >= w.thought:
		to = len(w.tokens)
	}
	reasoning := fmt.Sprintf(`"reasoning_tokens":%d`, max(min(upTo, to)-from, 0))
	if s.kind == engine.SGLang {
		counts += "," + reasoning
	}
	return fmt.Sprintf(`{%s,"completion_tokens_details":{%s}}`, counts, reasoning)
}

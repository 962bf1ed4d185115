package mock

import (
	"cmp"
	"crypto/rand"
	"encoding/json/v2"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/kv"
)

const (
	maxSequences = 1024    // in one request
	maxJobTokens = 1 << 24 // in all the prompts and outputs of one request
)

// A job is the engine's work for one HTTP request.
type job struct {
	*call
	request   *prompt.Request
	id, model string
	created   int64
	adapter   adapter
	choices   int // sequences for each prompt
	sequences []*sequence
	limit     int // on each output, or 0
	wake      chan struct{}
	half      half // nil unless the request is split
	// parameters, if set, returns the reply's kv_transfer_params once the first sequence has finished.
	parameters func() object
}

// newJob parses a request and finds its model.
func (s *Server) newJob(c *call, api prompt.API, idPrefix string, required ...string) (*job, error) {
	request, err := c.parse(api)
	if err != nil {
		return nil, err
	}
	j := &job{
		call: c, request: request, id: idPrefix + cmp.Or(c.Header.Get("X-Request-Id"), newID()),
		model: cmp.Or(request.Model, s.config.Model), created: time.Now().Unix(), choices: 1, wake: make(chan struct{}, 1),
	}
	if s.config.IgnoreContinue && c.fields["continue_final_message"].Bool() {
		j.request, err = prompt.Parse(api, c.bodyWith("continue_final_message", false))
		if err != nil {
			return nil, err
		}
	}
	if err := c.require(required...); err != nil {
		return nil, err
	}
	j.adapter, err = s.findModel(s.config.servedName(j.model, request.Adapter))
	return j, err
}

func newID() string { return strings.ToLower(rand.Text()) }

// tokens returns the prompt of a request.
func (s *Server) tokens(request *prompt.Request, bodyBytes int) ([]uint32, error) {
	tokens, err := s.config.Codec.Tokens(make([]uint32, 0, bodyBytes/4+64), request)
	if err != nil {
		return nil, badRequest("", "%v", err)
	}
	if request.API == prompt.Completion {
		return tokens, s.checkIDs(tokens)
	}
	if n := len(tokens); s.config.IgnoreContinue && n > 1 && tokens[n-2] == s.author.markers.end[0] {
		tokens = tokens[:n-1] // DeepSeek's format has no newline after a message.
	}
	for i := 0; i < len(tokens); i++ {
		if !prompt.IsMedia(tokens[i]) {
			continue
		}
		tokens[i] %= uint32(len(s.author.tokens)) // An image becomes ordinary tokens that depend on its digest.
		if i+1 == len(tokens) || !prompt.IsMedia(tokens[i+1]) {
			tokens = slices.Insert(tokens, i, slices.Repeat(tokens[i:i+1], s.config.ImageTokens)...)
		}
	}
	return tokens, nil
}

func (s *Server) checkIDs(tokens []uint32) error {
	if len(tokens) > 0 && int(slices.Max(tokens)) >= len(s.author.tokens) {
		return badRequest("", "Token id %d is out of vocabulary", slices.Max(tokens))
	}
	return nil
}

// prompts returns the tokens of a field that holds a text, a list of token ids,
// or a list of either.
func (s *Server) prompts(j *job, name string) (prompts [][]uint32, err error) {
	items := []gjson.Result{j.fields[name]}
	if first := items[0].Get("0"); items[0].IsArray() && first.Exists() && first.Type != gjson.Number {
		items = items[0].Array()
	}
	for _, item := range items {
		request := j.request
		if len(items) > 1 || name != "prompt" || request.API != prompt.Completion {
			body := `{"add_special_tokens":` + cmp.Or(j.fields["add_special_tokens"].Raw, "true") + `,"prompt":` + item.Raw + "}"
			if request, err = prompt.Parse(prompt.Completion, []byte(body)); err != nil {
				return nil, err
			}
		}
		tokens, err := s.tokens(request, len(item.Raw))
		if err != nil {
			return nil, err
		}
		prompts = append(prompts, tokens)
	}
	return prompts, nil
}

// addChat adds the sequences of a request that has one templated prompt. Its
// output is bounded by the first of limits that the body has.
func (s *Server) addChat(j *job, limits ...string) (err error) {
	j.limit, err = j.count(limits...)
	if err != nil {
		return err
	}
	tokens, err := s.exactPrompt(j)
	if tokens == nil && err == nil {
		tokens, err = s.tokens(j.request, len(j.body))
	}
	if err != nil {
		return err
	}
	return s.add(j, tokens)
}

// exactPrompt returns the tokens that a chat gives in place of its messages, or nil. Each engine has a field of its own.
func (s *Server) exactPrompt(j *job) (tokens []uint32, err error) {
	var field gjson.Result
	switch {
	case j.request.API != prompt.Chat || s.config.IgnorePromptIDs:
	case s.config.Engine == VLLM:
		field = j.transferParams().Get("prompt_token_ids")
	case s.config.Engine == SGLang:
		field = j.fields["input_ids"]
	}
	if field.Type == gjson.Null {
		return nil, nil
	}
	if json.Unmarshal([]byte(field.Raw), &tokens) != nil || len(tokens) == 0 {
		return nil, badRequest("", "The prompt's token ids must be a non-empty list of non-negative integers.")
	}
	return tokens, s.checkIDs(tokens)
}

// add writes the outputs for these prompts.
func (s *Server) add(j *job, prompts ...[]uint32) error {
	if len(prompts)*j.choices > maxSequences {
		return badRequest("n", "A request may have at most %d sequences.", maxSequences)
	}
	least, api := j.fields["min_tokens"].Int(), j.request.API
	if j.limit > 0 && least > int64(j.limit) && (api == prompt.Chat || api == prompt.Completion) {
		return badRequest("", "min_tokens must be less than or equal to max_tokens=%d, got %d.", j.limit, least)
	}
	total := 0
	for _, tokens := range prompts {
		room := s.config.MaxContext - len(tokens)
		if len(tokens) == 0 {
			return badRequest("", "The decoder prompt cannot be empty")
		}
		if room < max(j.limit, 1) {
			return badRequest("input_tokens",
				"This model's maximum context length is %d tokens. However, you requested %d output tokens and your prompt contains %d input tokens.",
				s.config.MaxContext, j.limit, len(tokens))
		}
		for choice := range j.choices {
			q := &sequence{tokens: tokens, adapter: j.adapter, salt: j.request.Salt, wake: j.wake, choice: choice, limit: cmp.Or(j.limit, room)}
			if choice > 0 {
				q.tokens = slices.Clone(tokens)
			}
			q.PromptTokens = len(tokens)
			s.write(j, q)
			if total += len(q.tokens); total > max(maxJobTokens, s.config.MaxContext) {
				return badRequest("n", "A request may have at most %d tokens in all its sequences.", maxJobTokens)
			}
			s.seal(q)
			j.sequences = append(j.sequences, q)
		}
	}
	return nil
}

// seal describes a sequence to the engine, once it has its output.
func (s *Server) seal(q *sequence) {
	hasher := kv.Hasher{BlockSize: s.config.BlockSize, Adapter: q.adapter.name, Salt: q.salt}
	q.OutputTokens, q.Hashes = len(q.words), hasher.AppendSaltedOnce(nil, q.tokens)
}

// write gives a sequence its output. An agent's turn stops by itself. Plain words always reach
// the request's limit; without one they stop by themselves, unless the request ignores that.
func (s *Server) write(j *job, q *sequence) {
	if !s.author.act(q, q.choice, q.limit, j.fields["stop_token_ids"].Array()) {
		s.author.write(q, q.choice, q.limit, j.limit == 0 && !j.fields["ignore_eos"].Bool())
		q.cut = len(q.words) == q.limit
	}
	if q.turn > 0 {
		q.parsed = s.newParser(j, q).parse(q.words)
	}
}

// usage counts each prompt once, however many choices it has. It may be called
// once every sequence has a token.
func (j *job) usage() (prompt, cached, output int) {
	for i, q := range j.sequences {
		if output += len(q.words); i%j.choices == 0 {
			prompt, cached = prompt+q.PromptTokens, cached+*cmp.Or(q.toldCached, &q.CachedTokens)
		}
	}
	return prompt, cached, output
}

// withParameters adds a prefiller's parameters to a reply.
func (j *job) withParameters(reply object) object {
	if j.parameters != nil {
		reply[transferField] = j.parameters()
	}
	return reply
}

// chooseRank honours the rank header and fields where the real engine does, and otherwise takes the least loaded rank.
func (s *Server) chooseRank(j *job) (*rank, error) {
	ranks := s.liveRanks()
	deaf := j.URL.Path == "/v1/responses" && s.config.Engine == VLLM && strings.HasPrefix(s.config.Version, "0.32.")
	i, chosen := s.routedRank(j, len(ranks))
	if header, err := strconv.Atoi(j.Header.Get("X-Data-Parallel-Rank")); err == nil && !deaf {
		i, chosen = header, true
	}
	if chosen {
		first := 0
		if s.config.Engine == VLLMRust {
			first = s.config.FirstRank
		}
		if i < first || i >= first+len(ranks) {
			return nil, badRequest("", "data_parallel_rank %d is out of range [%d, %d).", i, first, first+len(ranks))
		}
		return ranks[i-first], nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	best, least := ranks[0], math.MaxInt
	for i := range ranks {
		r := ranks[(s.turn+i)%len(ranks)]
		if stats, _, _ := r.stats(); 4*stats.Waiting+stats.Running < least {
			best, least = r, 4*stats.Waiting+stats.Running
		}
	}
	s.turn = best.index + 1
	return best, nil
}

// A dialect words a job's reply in one API.
type dialect interface {
	// whole returns the body of a reply that is not streamed.
	whole() any
	// appendToken appends the server-sent events for one token of a sequence,
	// with those that open or close the sequence if it is the first or last.
	appendToken(dst []byte, sequence, token int) []byte
	// appendEnd appends the events that follow every sequence.
	appendEnd(dst []byte) []byte
	// appendFailure appends the events that end a stream whose request has failed in the engine.
	appendFailure(dst []byte, r *refusal) []byte
}

// generate runs a job, streamed if its request says so.
func (s *Server) generate(j *job, d dialect) (err error) {
	j.half, err = s.newHalf(j)
	if err != nil {
		return err
	}
	if j.request.Stream {
		return s.run(j, nil, d)
	}
	return s.run(j, d.whole, nil)
}

// run gives the job to the engine and answers the client, with a stream in d or,
// if that is nil, with whole. If the client hangs up, the engine drops the job.
func (s *Server) run(j *job, whole func() any, d dialect) error {
	stream := d != nil
	r, err := s.chooseRank(j)
	if err != nil {
		return err
	}
	if stream {
		j.w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	}
	// SGLang sends nothing, not even the status, while it waits for the other half.
	opens := stream && !s.config.atOnce()
	if j.half != nil {
		if opens {
			j.flush(nil)
		}
		defer j.half.end(r)
		if err := j.half.before(r); err != nil {
			return j.fail(r, d, err)
		}
	}
	if latency := s.config.Profile.Latency(); latency > 0 && !s.config.NoDelay {
		time.Sleep(r.wall(latency))
	}
	s.recall(j, r)
	r.submit(j.sequences)
	sent, unfinished := make([]int, len(j.sequences)), len(j.sequences)
	var events []byte
	if opens {
		j.flush(nil)
	}
	for unfinished > 0 {
		select {
		case <-j.wake:
		case <-j.Context().Done():
			r.abort(j.sequences)
			return nil
		}
		for i, q := range j.sequences {
			for ready := int(q.ready.Load()); sent[i] < ready; sent[i]++ {
				if sent[i] == len(q.words)-1 {
					unfinished--
				}
				if stream {
					events = d.appendToken(events, i, sent[i])
				}
				if len(events) > 64<<10 {
					events = j.flush(events)
				}
			}
		}
		if len(events) > 0 && unfinished > 0 {
			events = j.flush(events)
		}
	}
	if j.half != nil {
		if err := j.half.after(r); err != nil {
			return j.fail(r, d, err)
		}
	}
	if !stream {
		return j.reply(whole())
	}
	_, _ = j.w.Write(d.appendEnd(events)) // The work is done, whoever is listening.
	return nil
}

// fail ends a job whose half has failed, or whose client has gone meanwhile. A stream keeps its status.
func (j *job) fail(r *rank, d dialect, err error) error {
	failure, _ := errors.AsType[*refusal](err)
	switch {
	case j.Context().Err() != nil:
		r.count(&r.aborted, len(j.sequences))
	case d == nil || failure == nil:
		return err
	default:
		_, _ = j.w.Write(d.appendFailure(nil, failure)) // There is nothing more to say to a client that has gone.
	}
	return nil
}

// flush sends events and returns the emptied buffer. A write that fails ends
// the request's context.
func (c *call) flush(events []byte) []byte {
	_, _ = c.w.Write(events)
	c.w.(interface{ Flush() }).Flush()
	return events[:0]
}

// appendEvent appends a server-sent event, named by its type if it has one.
func appendEvent(dst []byte, data object) []byte {
	if name, ok := data["type"].(string); ok {
		dst = appendText(dst, "event: ", name, "\n")
	}
	return append(appendJSON(append(dst, "data: "...), data), "\n\n"...)
}

func appendText(dst []byte, parts ...string) []byte {
	for _, part := range parts {
		dst = append(dst, part...)
	}
	return dst
}

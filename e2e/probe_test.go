//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// patience is how long a router may take to show what a running engine has done.
const patience = time.Minute

// A probe compares what a router expects of its one engine with what the engine then reports.
type probe struct {
	router
	engine  server
	worker  admin.Worker
	markers int
	// unseen counts the tokens that the engine adds to a chat's end, by a default that it does not show.
	unseen int
	// inferred is set for a hybrid model whose events name no states. /explain shows the router's inferences as predicted.
	inferred bool
}

// A reading is in tokens.
type reading struct {
	counted, prompt   int // The prompt's length, by the router and by the engine.
	predicted, cached int
	// explained is the longest prefix that /explain finds on any rank. It rests on events alone, if there
	// are any, whereas a prediction may rest on a recent request and so agree with a wrong hash.
	explained int
}

// startProbe starts a router for an engine, and waits until it has checked its tokenizer and hears any events.
func startProbe(t *testing.T, e server, events bool, args ...string) *probe {
	e.awaitHealth(t)
	p := &probe{router: startRouter(t, 1, args...), engine: e}
	p.worker = p.workers()[0]
	p.awaitSelfCheck(t)
	if events {
		// An engine drops the events that it has before a subscription reaches it.
		for rank := range max(p.worker.Ranks, 1) {
			testenv.AwaitWithin(t, 3*patience, "the first event", func() bool {
				marker := p.mark(t, rank)
				time.Sleep(time.Second)
				return p.explain(t, marker).explained > 0
			})
		}
		if p.worker = p.workers()[0]; p.worker.Index != "events" {
			t.Fatalf("the router sees %+v", p.worker)
		}
	}
	return p
}

// post fails the test unless the reply is 200.
func post(t *testing.T, url string, header http.Header, body any) (gjson.Result, http.Header) {
	t.Helper()
	data, _ := json.Marshal(body)
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, bytes.NewReader(data))
	if err != nil {
		t.Fatal(err)
	}
	req.Header.Set("Content-Type", "application/json")
	for name := range header {
		req.Header.Set(name, header.Get(name))
	}
	resp, err := (&http.Client{Timeout: 5 * patience}).Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s, %v: %.600s", url, resp.Status, err, reply)
	}
	return gjson.ParseBytes(reply), resp.Header
}

// pin returns the headers that send a request to one rank.
func (p *probe) pin(rank int) http.Header {
	header := http.Header{"X-Stoker-Worker": {p.worker.ID}}
	header.Set(engine.RankHeader, strconv.Itoa(rank))
	return header
}

// mark has a rank cache a new prompt behind the router's back, and returns a continuation of it.
func (p *probe) mark(t *testing.T, rank int) object {
	p.markers++
	length := max(p.worker.BlockSize, 64) + 1
	body := tokenPrompt(p.markers, length)
	body["model"] = p.worker.Models[0]
	post(t, p.engine.url+completions.path, p.pin(rank), body)
	return tokenPrompt(p.markers, length+1)
}

// settle waits until the router has every event so far. A rank's events keep their order,
// so it is enough to see those of a marker, and the wait owes nothing to the prompt under test.
func (p *probe) settle(t *testing.T) {
	if p.worker.Index != "events" {
		return
	}
	for rank := range max(p.worker.Ranks, 1) {
		marker := p.mark(t, rank)
		testenv.AwaitWithin(t, patience, "a marker's events", func() bool { return p.explain(t, marker).explained > 0 })
	}
}

func (p *probe) explain(t *testing.T, body object) reading {
	reply, _ := post(t, p.admin+"/explain", nil, body)
	r, source := reading{counted: int(reply.Get("prompt_tokens").Int())}, "device"
	if p.workers()[0].Index != "events" {
		source = "predicted"
	}
	for _, cached := range reply.Get("workers.#.cached_tokens").Array() {
		r.explained = max(r.explained, int(cached.Get(source).Int()))
		if p.inferred {
			r.explained = max(r.explained, int(cached.Get("predicted").Int()))
		}
	}
	return r
}

// send routes one request.
func (p *probe) send(t *testing.T, a api, header http.Header, body object) reading {
	t.Helper()
	body["model"] = p.worker.Models[0]
	r := p.explain(t, body)
	reply, header := post(t, p.url+a.path, header, body)
	prompt, cached := a.usage(reply.Get("usage"))
	r.prompt, r.cached = int(prompt), int(cached)
	var err error
	if r.predicted, err = strconv.Atoi(header.Get("X-Stoker-Predicted-Tokens")); err != nil {
		t.Fatal(err)
	}
	p.settle(t)
	return r
}

// exact allows for two things. An engine recomputes a last block so as to have a token to
// run, and one with no blocks, such as llama.cpp, reuses tokens beyond the router's last one.
func (p *probe) exact(r reading) bool {
	size := p.worker.BlockSize
	agrees := func(tokens int) bool { return min(tokens, (r.prompt-1)/size*size) == r.cached/size*size }
	return r.counted+p.unseen == r.prompt && agrees(r.predicted) && agrees(r.explained)
}

// metric sums the samples whose name and labels match a pattern.
func metric(t *testing.T, url, pattern string) (sum float64) {
	for _, match := range regexp.MustCompile(`(?m)^`+pattern+`.* (\S+)$`).FindAllStringSubmatch(page(t, url+"/metrics"), -1) {
		value, err := strconv.ParseFloat(match[1], 64)
		if err != nil {
			t.Fatal(err)
		}
		sum += value
	}
	return sum
}

func (r router) awaitSelfCheck(t *testing.T) {
	testenv.AwaitWithin(t, 3*patience, "the self-check", func() bool { return metric(t, r.admin, `stoker_tokenizer_checks_total`) > 0 })
}

// hashedElsewhere counts the prompts that the router did not tokenize itself.
func (r router) hashedElsewhere(t *testing.T) float64 {
	return metric(t, r.admin, `stoker_prompts_total`) - metric(t, r.admin, `stoker_prompts_total\{method="local"`)
}

// findings returns the kinds of the faults that the router names now.
func (r router) findings(t *testing.T) (kinds []string) {
	for _, kind := range gjson.Get(page(t, r.admin+"/diagnosis"), "findings.#.kind").Array() {
		kinds = append(kinds, kind.Str)
	}
	return kinds
}

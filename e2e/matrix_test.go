//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"
)

// TestMatrix holds each cell of the table in docs/engines.md to its claim, and logs the tokens
// as predicted/cached. A part runs alone, as with -run Matrix/sglang or -run Matrix//gptoss/chat.
func TestMatrix(t *testing.T) {
	for _, row := range pairings(t) {
		t.Run(row.engine+"/"+row.model.name, func(t *testing.T) {
			t.Parallel()
			row.check(t, row.start(t), rand.New(rand.NewPCG(1, 0)))
		})
	}
}

func (row pairing) check(t *testing.T, e server, random *rand.Rand) {
	args := []string{"--worker", e.url}
	if row.engine == "llama.cpp" { // It names no tokenizer.
		args = append(args, "--tokenizer", model)
	}
	p := startProbe(t, e, row.hasEvents(), args...)
	p.inferred = row.engine == "sglang" && row.model.name == "gemma3"
	if max(p.worker.Ranks, 1) != max(row.model.ranks, 1) {
		t.Fatalf("the router sees %+v", p.worker)
	}
	// Limits come last, since their findings last.
	for _, limits := range []bool{false, true} {
		for n, a := range apis {
			claim, c := row.claims[n], cell{p, a, random, row.model.vllmTools != "", n}
			if limits == (claim == exact) {
				continue
			}
			t.Run(a.name, func(t *testing.T) {
				if limits {
					c.checkLimit(t, strings.Trim(claim, "`"))
				} else {
					c.checkExact(t)
				}
			})
		}
	}
}

// A cell is one API of one engine and model.
type cell struct {
	*probe
	api    api
	random *rand.Rand
	tools  bool
	rounds int // Chooses the rank of the next conversation.
}

func (c *cell) checkExact(t *testing.T) {
	before := c.hashedElsewhere(t)
	if wrong := c.run(t, steps(c.random, c.tools)); wrong != nil {
		t.Errorf("with blocks of %d tokens:\n%s", c.worker.BlockSize, strings.Join(wrong, "\n"))
	}
	if after := c.hashedElsewhere(t); after != before {
		t.Errorf("%v prompts were not hashed locally", after-before)
	}
	if findings := c.findings(t); findings != nil {
		t.Errorf("the router finds %q", findings)
	}
}

// checkLimit wants wrong predictions, and then a finding, which may rest on many requests.
func (c *cell) checkLimit(t *testing.T, finding string) {
	all := steps(c.random, c.tools)
	if c.run(t, all) == nil {
		t.Error("every prediction was right")
	}
	for range 30 {
		if time.Sleep(time.Second); slices.Contains(c.findings(t), finding) { // The router looks for faults once a second.
			return
		}
		c.run(t, all[1:3]) // The conversation and a fork of it take turns.
	}
	t.Errorf("the router finds %q, want %s", c.findings(t), finding)
}

// run sends requests, and describes the wrong predictions.
func (c *cell) run(t *testing.T, steps []step) (wrong []string) {
	var line []string
	for _, s := range steps {
		var header http.Header
		if s.name == "new" && c.worker.Ranks > 1 { // The router must then find the rank by itself.
			c.rounds++
			header = c.pin(c.rounds % c.worker.Ranks)
		}
		r := c.send(t, c.api, header, c.api.body(s.conversation))
		line = append(line, fmt.Sprintf("%s %d/%d", s.name, r.predicted, r.cached))
		if r.counted+c.unseen != r.prompt { // Even a cell with a limit has the right tokens.
			t.Errorf("%s: %+v", s.name, r)
		}
		if !c.exact(r) || s.hits && r.cached < r.prompt/2 {
			wrong = append(wrong, fmt.Sprintf("%s: %+v", s.name, r))
		}
	}
	t.Log(strings.Join(line, ", "))
	return wrong
}

// A step is one request.
type step struct {
	name string
	conversation
	// hits is set where every engine must reuse most of the prompt, so that nothing passes by predicting nothing.
	hits bool
}

func steps(random *rand.Rand, tools bool) []step {
	system := []string{prose(random, 25) + ".", prose(random, 25) + "."}
	say := func(users ...string) conversation { return conversation{system, users, tools} }
	// Each fork is more than a window, and more than any block, from the next and from the end.
	head, tail, second, third := prose(random, 160), prose(random, 80), prose(random, 90), prose(random, 150)
	first := head + " " + tail
	return []step{
		{name: "new", conversation: say(first, second+" "+third)},
		{name: "continuation", conversation: say(first, second+" "+third, prose(random, 40)), hits: true},
		{name: "first fork", conversation: say(head + " One " + prose(random, 40))},
		{name: "second fork", conversation: say(head + " Two " + prose(random, 40))},
		{name: "later fork", conversation: say(first, second+" Three "+prose(random, 40))},
		{name: "repeat", conversation: say(first, second+" "+third)},
	}
}

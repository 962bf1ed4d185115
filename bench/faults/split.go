package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os/exec"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	// In a fleet with roles, a client hangs up on one question in hangUpOneIn, within longestHangUp.
	hangUpOneIn   = 20
	longestHangUp = 100 * time.Millisecond
)

// A split describes a disaggregated fleet. The zero value has no roles.
type split struct {
	name, flow string
	roles      []string // For each engine.
}

var twoPairs = []string{"prefill", "prefill", "decode", "decode"}

var splits = map[string]split{
	"chaos-split":  {"split", "vllm", twoPairs},
	"chaos-both":   {"both", "vllm", slices.Repeat([]string{"both"}, 4)},
	"chaos-push":   {"push", "vllm-push", twoPairs},
	"chaos-sglang": {"sglang", "sglang", twoPairs},
}

func (s split) role(engine int) string {
	if s.roles == nil {
		return ""
	}
	return s.roles[engine]
}

func (s split) engine() mock.Engine {
	if s.flow == "sglang" {
		return mock.SGLang
	}
	return mock.VLLM
}

// victims returns engines in a random order, less those that it takes to serve: one that decodes, and on SGLang one that prefills.
func (s split) victims(random *rand.Rand, engines int) []int {
	order := random.Perm(engines)
	if s.roles == nil {
		return order[:engines-1]
	}
	spare := func(prefiller bool) {
		i := slices.IndexFunc(order, func(engine int) bool { return (s.roles[engine] == "prefill") == prefiller })
		order = slices.Delete(order, i, i+1)
	}
	if spare(false); s.engine() == mock.SGLang {
		spare(true)
	}
	return order
}

// A ledger holds the counts of each process that an engine has had, as they were last read.
type ledger map[*exec.Cmd]mock.Handovers

// read returns the sum over all processes. It has the leases, rooms and waits of the living alone.
func (l ledger) read(ctx context.Context, engines []*process) (sum mock.Handovers, err error) {
	for _, engine := range engines {
		var h mock.Handovers
		if code, body := call(ctx, http.MethodGet, engine.address+"/mock/handovers", ""); json.Unmarshal([]byte(body), &h) != nil {
			return sum, fmt.Errorf("%s gives no counts: %d %s", engine.name, code, body)
		}
		l[engine.cmd] = h
		sum.Pinned, sum.Rooms, sum.Awaiting = sum.Pinned+h.Pinned, sum.Rooms+h.Rooms, sum.Awaiting+h.Awaiting
	}
	for _, h := range l {
		sum.Sent, sum.Freed, sum.Expired = sum.Sent+h.Sent, sum.Freed+h.Freed, sum.Expired+h.Expired
		sum.WrongReads, sum.Failed = sum.WrongReads+h.WrongReads, sum.Failed+h.Failed
	}
	return sum, nil
}

// settle waits until the engines have no lease, room or half of a request left, and returns their counts.
func (l ledger) settle(ctx context.Context, engines []*process) (sum mock.Handovers, err error) {
	if await(ctx, "the handovers to end", func() bool {
		sum, err = l.read(ctx, engines)
		return err == nil && sum.Pinned+sum.Rooms+sum.Awaiting == 0
	}) != nil {
		return sum, errors.Join(err, fmt.Errorf("the engines are left with %+v", sum))
	}
	return sum, nil
}

// runSplit first causes only the faults that leave every process running, under which no lease
// may expire, and then all. Nobody can free the blocks that a frozen prefiller pins as it wakes.
func (c *chaos) runSplit(ctx context.Context, name string) []measure.Row {
	// Blocks that are to be pushed can be freed only by having them pushed for another prompt,
	// and that is not safe once a decoder has been sent their request.
	pushes := c.split.flow == "vllm-push"
	c.ledger = ledger{}
	c.load(ctx, slices.DeleteFunc(slices.Clone(c.faults), func(f fault) bool { return f.stops }), c.requests/3)
	living, err := c.ledger.settle(ctx, c.engines)
	if c.report(err); living.Sent == 0 || living.Expired > 0 && !pushes {
		c.report(fmt.Errorf("with every engine alive, their counts came to %+v", living))
	}
	c.load(ctx, c.faults, c.requests)
	all, err := c.ledger.settle(ctx, c.engines)
	c.report(err)
	if all.WrongReads > 0 && !pushes {
		c.report(fmt.Errorf("decoders took blocks that were not their prompts' %d times", all.WrongReads))
	}
	return []measure.Row{
		figure(name+": split replies", "", c.splitReplies.Load()), figure(name+": hang-ups", "", c.hangUps.Load()),
		figure(name+": transfers", "", all.Sent), figure(name+": failed transfers", "", all.Failed), figure(name+": leases freed unread", "", all.Freed),
		figure(name+": leases expired with every engine alive", "", living.Expired), figure(name+": leases expired in all", "", all.Expired),
		figure(name+": reads of wrong blocks", "", all.WrongReads),
	}
}

// hangUp asks a question, and leaves at any stage of it.
func (c *chaos) hangUp(ctx context.Context, client *http.Client, random *rand.Rand, q question, router *process) {
	ctx, cancel := context.WithTimeout(ctx, between(random, time.Millisecond, longestHangUp))
	defer cancel()
	if _, err := q.ask(ctx, client, router.address); err != nil {
		c.hangUps.Add(1)
	}
}

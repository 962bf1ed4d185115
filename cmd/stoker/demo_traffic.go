package main

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/loadgen"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// keepBusy sends made-up traffic until ctx ends, so that the dashboard has something to show.
func (d *demoFleet) keepBusy(ctx context.Context) error {
	users := demoUsers{random: rand.New(rand.NewPCG(2, 2))}
	for ctx.Err() == nil {
		if _, err := loadgen.Run(ctx, loadgen.Config{URL: d.router.URL, Model: builtin.Model, Seed: 1}, users.round()); err != nil && ctx.Err() == nil {
			return err
		}
	}
	return nil
}

// demoRound is how much traffic is made at a time: a whole number of its waves.
const demoRound = 6 * time.Minute

// demoUsers makes about ten requests a second, from three kinds of client.
type demoUsers struct {
	random   *rand.Rand
	requests workload.Trace
}

func (u *demoUsers) round() workload.Trace {
	u.requests = nil
	// Chats come in waves.
	for at := time.Duration(0); at < demoRound; {
		u.chat(at)
		wave := 1 + 0.4*math.Sin(2*math.Pi*at.Seconds()/90)
		at += u.pause(time.Duration(float64(400*time.Millisecond) / wave))
	}
	// A batch job sends several new documents at once, which makes a queue.
	for at := 3 * time.Second; at < demoRound; at += 20*time.Second + u.pause(15*time.Second) {
		for range 8 + u.random.IntN(8) {
			u.send(at, u.extend(nil, 12), demoTokensPerID)
		}
	}
	// One client has a timestamp near the start of a long system prompt, for the diagnosis to find.
	for at := time.Duration(0); at < demoRound; at += u.pause(time.Second) {
		ids := demoText(0, 384)
		ids[1] = u.random.Uint64()
		u.send(at, u.extend(ids, 8), 8)
	}
	slices.SortStableFunc(u.requests, func(a, b workload.Request) int { return cmp.Compare(a.Arrival, b.Arrival) })
	return u.requests
}

// chat adds a few turns about a document. The library is larger than the fleet's
// caches, and some of its documents are far more popular than others.
func (u *demoUsers) chat(at time.Duration) {
	const library = 250
	document := 1 + int(library*math.Pow(u.random.Float64(), 1.5))
	ids := append([]uint64{0}, demoText(document, 8+document%16)...) // All share a system prompt.
	for range 1 + u.random.IntN(6) {
		ids = u.extend(ids, 1)
		u.send(at, ids, demoTokensPerID)
		if at += time.Second + u.pause(2*time.Second); u.random.IntN(6) == 0 {
			at += 30*time.Second + u.pause(30*time.Second) // The user steps away.
		}
	}
}

// demoText returns the ids of a numbered text, which are the same every time.
func demoText(number, length int) []uint64 {
	ids := make([]uint64, length)
	for i := range ids {
		ids[i] = uint64(number+1)<<32 | uint64(i)
	}
	return ids
}

// extend appends new text.
func (u *demoUsers) extend(ids []uint64, length int) []uint64 {
	for range length {
		ids = append(ids, u.random.Uint64())
	}
	return ids
}

func (u *demoUsers) pause(mean time.Duration) time.Duration {
	return time.Duration(u.random.ExpFloat64() * float64(mean))
}

func (u *demoUsers) send(at time.Duration, ids []uint64, tokensPerID int) {
	if at < demoRound {
		u.requests = append(u.requests, workload.Request{
			Arrival: at, InputTokens: len(ids) * tokensPerID, OutputTokens: 24 + u.random.IntN(96), IDs: ids, TokensPerID: tokensPerID,
		})
	}
}

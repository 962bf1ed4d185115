package peer

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/kv"
)

var (
	seeds     = flag.Int("seeds", 4, "how many seeds the model test runs")
	firstSeed = flag.Int("seed", 0, "the first of them")
)

// TestFleetModel runs three stores whose transfers are lost, damaged and delayed, beside wrong hints, resets
// and a drain. The model is that a key has one value. The seed fixes the requests and the faults, but not their timing.
func TestFleetModel(t *testing.T) {
	outcomes := map[outcome]int{}
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		if !t.Run("", func(t *testing.T) { runFleet(t, rand.New(rand.NewPCG(uint64(seed), 0)), outcomes) }) {
			t.Fatalf("replay with -seed=%d -seeds=1", seed)
		}
	}
	if t.Log(outcomes); *seeds >= 4 && min(outcomes[done], outcomes[damaged], outcomes[failed], outcomes[abandoned], outcomes[missing]) == 0 {
		t.Error("the workload misses what it is meant to test")
	}
}

func runFleet(t *testing.T, rng *rand.Rand, outcomes map[outcome]int) {
	const size = 3
	blockBytes := []int{100, 4096, 20000}[rng.IntN(3)]
	var ports [size]struct {
		setup
		network *relay
	}
	var addresses []string
	for i := range ports {
		p := &ports[i]
		p.setup = setup{blockBytes: blockBytes, hostBlocks: 12 + rng.IntN(50), diskBlocks: rng.IntN(2) * 60}
		p.Config = Config{Listener: listen(), Heartbeat: 10 * time.Millisecond, Patience: 500 * time.Millisecond}
		p.network = startRelay(t, p.Listener.Addr().String())
		p.Advertise, addresses = p.network.address, append(addresses, p.network.address)
		p.network.set(faultyNetwork(rand.New(rand.NewPCG(rng.Uint64(), 0))))
	}
	var fleet []*machine
	for _, p := range ports {
		fleet = append(fleet, start(t, p.setup, addresses...))
	}
	var engines sync.WaitGroup
	for _, m := range append(fleet, fleet...) {
		rng := rand.New(rand.NewPCG(rng.Uint64(), 0))
		engines.Go(func() { m.work(rng, fleet) })
	}
	engines.Wait()
	grace, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	fleet[0].store.Drain(grace)
	for _, m := range fleet {
		m.readAll("")
		m.readAll("salt:")
		m.halt()
		for _, result := range []outcome{done, missing, declined, abandoned, noRoom, damaged, failed, unreachable} {
			outcomes[result] += m.count(forRequest, result)
		}
	}
}

// faultyNetwork spares a probe's zeros, or no link would come up.
func faultyNetwork(rng *rand.Rand) tamperer {
	var mu sync.Mutex
	return func(chunk []byte) int {
		mu.Lock()
		fault, at, delay := rng.IntN(100), rng.IntN(len(chunk)), time.Duration(rng.IntN(30))*time.Millisecond
		mu.Unlock()
		switch {
		case chunk[at] == 0 || len(chunk) < 60:
		case fault < 4:
			chunk[at] ^= 1 << fault
		case fault < 8:
			return at
		case fault < 9:
			copy(chunk[at:], chunk[at+1:]) // A byte is lost.
		case fault < 20:
			time.Sleep(delay)
		}
		return len(chunk)
	}
}

func (m *machine) work(rng *rand.Rand, fleet []*machine) {
	for range 40 {
		letters := make([]byte, 1+rng.IntN(7))
		for i := range letters {
			letters[i] = "aaabc"[rng.IntN(5)]
		}
		prompt, other := []string{"", "", "", "salt:"}[rng.IntN(4)]+string(letters), fleet[rng.IntN(len(fleet))]
		switch n := rng.IntN(100); {
		case n < 80:
			if n < 70 { // Otherwise the router is wrong.
				other.put(prompt)
			}
			m.awaitLinkTo(other)
			m.hint(other.store.ID(), prompt, []time.Duration{time.Millisecond, 20 * time.Millisecond, time.Second, time.Second}[rng.IntN(4)])
			if n%4 > 0 { // Otherwise the request goes elsewhere.
				m.get(prompt, time.Duration(1+rng.IntN(100))*time.Millisecond)
			}
		case n < 90:
			m.follower.Prefetch(hintFor("", prompt, 10*time.Millisecond))
			m.put(prompt)
		case n < 95:
			m.get(prompt, 0)
		default:
			if err := m.store.Reset(context.Background(), kv.Host); err != nil && !errors.Is(err, store.ErrInUse) {
				m.t.Error(err)
			}
		}
	}
}

// awaitLinkTo waits a little for a link that has failed, so that most hints find one that works.
func (m *machine) awaitLinkTo(other *machine) {
	for range 10 {
		m.mu.Lock()
		l := m.linkTo(other.store.ID())
		up := other == m || l != nil && l.up()
		m.mu.Unlock()
		if up {
			return
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// readAll verifies every stored block that follows a prompt.
func (m *machine) readAll(prompt string) {
	for _, letter := range "abc" {
		longer := prompt + string(letter)
		if blocks, _ := blocksOf(longer); len(m.get(longer, 1)) == len(blocks) {
			m.readAll(longer)
		}
	}
}

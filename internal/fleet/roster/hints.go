package roster

import (
	"encoding/json/v2"
	"strconv"
	"strings"
	"sync"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/store/follow"
)

// maxHints bounds the hints that wait for a bus which does not read, and those whose receipts are awaited.
const maxHints = 4096

// A courier takes hints to agents. A request goes to its engine by a shorter way, so it waits for the agent's receipt.
type courier struct {
	bus   *bus.Bus
	inbox string
	queue follow.Hints

	mu      sync.Mutex
	last    uint64
	awaited map[uint64]chan struct{}
}

func newCourier(b *bus.Bus, inbox string) *courier {
	return &courier{bus: b, inbox: inbox, queue: follow.NewHints(maxHints), awaited: map[uint64]chan struct{}{}}
}

// pathTo returns the way to one agent's store.
func (c *courier) pathTo(agent wire.Instance) fleet.HintPath {
	subject := c.bus.Subject(wire.PrefetchSubject, agent.String())
	return func(hint gauge.Prefetch) <-chan struct{} {
		receipt := make(chan struct{})
		if c.queue.Put(hint, func(hint gauge.Prefetch) { c.send(subject, hint, receipt) }) == nil {
			return nil
		}
		return receipt
	}
}

func (c *courier) send(subject string, hint gauge.Prefetch, receipt chan struct{}) {
	c.mu.Lock()
	c.last++
	id := c.last
	c.awaited[id] = receipt
	delete(c.awaited, id-maxHints)
	c.mu.Unlock()
	payload, err := json.Marshal(hint)
	if err != nil || c.bus.Ask(subject, c.inbox+strconv.FormatUint(id, 10), payload) != nil { // The bus counts a failure, which costs a prefill.
		c.settle(id)
	}
}

// receive takes a receipt, or the bus's notice that the agent has gone.
func (c *courier) receive(m bus.Message) error {
	id, err := strconv.ParseUint(strings.TrimPrefix(m.Subject, c.inbox), 10, 64)
	if err == nil {
		c.settle(id)
	}
	return err
}

func (c *courier) settle(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if receipt := c.awaited[id]; receipt != nil {
		close(receipt)
		delete(c.awaited, id)
	}
}

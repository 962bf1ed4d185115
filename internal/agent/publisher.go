package agent

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// spacing is the least time between two rounds of reports. The first change
// after a lull goes out at once, and a burst shares its messages.
const spacing = 10 * time.Millisecond

// A Publisher runs a Reporter on a bus. It is safe for concurrent use.
type Publisher struct {
	Instance wire.Instance

	bus     *bus.Bus
	wake    chan struct{}
	stop    func()
	pumping sync.WaitGroup

	mu       sync.Mutex
	reporter *Reporter
}

// Publish starts a new instance, which lasts until Close.
func Publish(b *bus.Bus) (*Publisher, error) {
	p := &Publisher{Instance: wire.Instance(rand.Uint64()), bus: b, wake: make(chan struct{}, 1)}
	p.reporter = NewReporter(p.Instance, 0)
	greet := func() { p.Update((*Reporter).Greet) }
	queries, err := b.Subscribe(b.Subject(wire.QuerySubject, p.Instance.String()), p.answer)
	if err != nil {
		return nil, err
	}
	hellos, err := b.Subscribe(b.Subject(wire.HelloSubject), func(bus.Message) error { greet(); return nil })
	if err != nil {
		return nil, errors.Join(err, queries.Unsubscribe())
	}
	b.OnConnect(greet)
	ctx, cancel := context.WithCancel(context.Background())
	p.stop = func() {
		cancel()
		_, _ = queries.Unsubscribe(), hellos.Unsubscribe() // They fail only if the bus has closed.
	}
	p.pumping.Go(func() { p.pump(ctx) })
	return p, nil
}

// Update runs change with the reporter to itself, and then has what is due published.
func (p *Publisher) Update(change func(*Reporter)) {
	p.Read(change)
	pause.Wake(p.wake)
}

// Read is Update for a function that leaves nothing to publish.
func (p *Publisher) Read(read func(*Reporter)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	read(p.reporter)
}

// Close publishes what is still due, and stops.
func (p *Publisher) Close() {
	p.stop()
	p.pumping.Wait()
}

func (p *Publisher) pump(ctx context.Context) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for last := false; ; {
		var reports [][]byte
		var next time.Time
		began := time.Now()
		p.Read(func(r *Reporter) { reports, next = r.Due(began) })
		for _, report := range reports {
			_ = p.bus.Publish(p.bus.Subject(wire.SubjectOf(report)), report) // The bus counts a failure, and routers ask for what they miss.
		}
		if last {
			return
		}
		timer.Reset(time.Until(next))
		select {
		case <-ctx.Done():
			last = true
		case <-timer.C:
		case <-p.wake:
			time.Sleep(spacing - time.Since(began))
		}
	}
}

func (p *Publisher) answer(m bus.Message) (err error) {
	if m.Reply == "" {
		return errors.New("a query has no subject for its reply")
	}
	var parts [][]byte
	p.Update(func(r *Reporter) { parts, err = r.Answer(m.Payload) })
	for _, part := range parts {
		if p.bus.Publish(m.Reply, part) != nil {
			break // The router asks again.
		}
	}
	return err
}

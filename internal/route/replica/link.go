package replica

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/route"
)

// A Link runs a Replica on the bus.
type Link struct {
	*Replica
	stop    context.CancelFunc
	running sync.WaitGroup
	untold  chan []byte
}

// Join shares a router's requests with the bus's other routers until Close.
func Join(b *bus.Bus, router *route.Router) (*Link, error) {
	news := make(chan struct{}, 1)
	l := &Link{untold: make(chan []byte, maxUntold), Replica: New(router, rand.Uint64(), func() {
		select {
		case news <- struct{}{}:
		default:
		}
	})}
	subject := b.Subject("routers")
	subscription, err := b.Subscribe(subject, func(m bus.Message) error { return l.Receive(time.Now(), m.Payload) })
	if err != nil {
		return nil, err
	}
	b.OnConnect(func() { l.Beat(time.Now()) })
	// The bus counts what it cannot send, and the next state makes up for it.
	flush := func() { l.Flush(func(message []byte) { _ = b.Publish(subject, message) }) }

	ctx, stop := context.WithCancel(context.Background())
	l.stop = stop
	l.running.Go(func() { l.tell(ctx, b) })
	// Whatever news comes while one message is being sent makes up the next.
	l.running.Go(func() {
		for {
			select {
			case <-news:
				flush()
			case <-ctx.Done():
				l.Leave()
				flush()
				_ = subscription.Unsubscribe() // It fails only if the connection is closed.
				return
			}
		}
	})
	// Silent routers must expire even while a stalled bus blocks the sending.
	l.running.Go(func() {
		for beats := time.Tick(BeatInterval); ; {
			select {
			case <-beats:
				l.Beat(time.Now())
			case <-ctx.Done():
				return
			}
		}
	})
	return l, nil
}

// Close tells the others that the router has gone. Call it before the bus's Close.
func (l *Link) Close() {
	l.stop()
	l.running.Wait()
}

var (
	peersDesc    = prometheus.NewDesc("stoker_replica_peers", "Other routers that this one hears.", nil, nil)
	requestsDesc = prometheus.NewDesc("stoker_replica_requests", "Other routers' requests that this one counts now.", nil, nil)
	guessesDesc  = prometheus.NewDesc("stoker_replica_guesses_total", "Other routers' choices that this one had worked out (same) or had not (corrected).", []string{"result"}, nil)
	faultsDesc   = prometheus.NewDesc("stoker_replica_faults_total", "Faults in sharing with other routers: lost or stale messages; late, expired or unplaced requests; unsent notes.", []string{"kind"}, nil)
)

// Describe makes a Link a prometheus.Collector.
func (l *Link) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(l, out) }

// Collect makes a Link a prometheus.Collector.
func (l *Link) Collect(out chan<- prometheus.Metric) {
	stats := l.Stats()
	out <- prometheus.MustNewConstMetric(peersDesc, prometheus.GaugeValue, float64(stats.Peers))
	out <- prometheus.MustNewConstMetric(requestsDesc, prometheus.GaugeValue, float64(stats.Requests))
	for desc, counts := range map[*prometheus.Desc]map[string]uint64{
		guessesDesc: {"same": stats.Guessed, "corrected": stats.Corrected},
		faultsDesc: {
			"lost": stats.Lost, "stale": stats.Stale, "late": stats.Late,
			"expired": stats.Expired, "unplaced": stats.Unplaced, "unsent": stats.Unsent,
		},
	} {
		for label, n := range counts {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(n), label)
		}
	}
}

package server_test

import (
	"context"
	"net/http"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// startReplicas starts routers on one bus, and waits until all hear each other.
func startReplicas(t *testing.T, bus *bustest.Server, n int, specs []string) (routers []*rig) {
	for range n {
		routers = append(routers, start(t, specs, func(c *server.Config) { c.Bus.URL = bus.URL }))
	}
	for _, r := range routers {
		r.awaitMetric("stoker_replica_peers", float64(n-1))
	}
	return routers
}

func (r *rig) awaitMetric(name string, want float64, labels ...string) {
	r.t.Helper()
	r.await(name, func() bool { return r.metric(name, labels...) == want })
}

func TestReplicasSharePredictions(t *testing.T) {
	_, urls := startMocks(t, 4, mock.Config{NoEvents: true})
	routers := startReplicas(t, bustest.Start(t), 3, urls)
	for _, r := range routers {
		r.examined(len(urls))
	}
	var clients sync.WaitGroup
	for conversation := range 6 {
		clients.Go(func() {
			body := chat(words(conversation, 3000))
			home := routers[conversation%3].ok(chatPath, body).worker()
			for _, r := range routers {
				r.await("the prediction", func() bool { return r.cached(body, home).Predicted >= 3000 })
			}
		})
	}
	clients.Wait()
	for _, r := range routers {
		r.awaitMetric("stoker_replica_requests", 0)
		r.awaitMetric("stoker_worker_mirrored_requests", 0)
	}
}

func TestReplicasOutliveEachOtherAndTheBus(t *testing.T) {
	engines, urls := startMocks(t, 2, mock.Config{Speedup: 1})
	bus := bustest.Start(t)
	routers := startReplicas(t, bus, 3, urls)
	survivor, victim := routers[0], routers[2]

	engines[0].Pause()
	ctx, hangUp := context.WithCancel(t.Context())
	var client sync.WaitGroup
	defer client.Wait()
	defer hangUp()
	client.Go(func() {
		if resp, err := victim.open(ctx, http.MethodPost, victim.URL+chatPath, chat(words(1, 100)), "X-Stoker-Worker", id(urls[0])); err == nil {
			resp.Body.Close()
		}
	})
	survivor.awaitMetric("stoker_worker_mirrored_requests", 1)
	// Another router's requests do not hold up a drain.
	<-routers[1].Fleet.Worker(id(urls[0])).Drain()

	victim.Bus.Close() // To the others, it has died with no last word.
	survivor.awaitMetric("stoker_worker_mirrored_requests", 0)
	survivor.await("the expiry", func() bool { return survivor.metric("stoker_replica_faults_total", "expired") == 1 })
	survivor.awaitMetric("stoker_replica_peers", 1)
	hangUp()
	engines[0].Resume()

	bus.Stop()
	survivor.ok(chatPath, chat(words(2, 100)))
	routers[1].ok(chatPath, chat(words(3, 100)))
	survivor.awaitMetric("stoker_replica_peers", 0)
	bus.Start()
	survivor.awaitMetric("stoker_replica_peers", 1)

	outsider := bus.Join()
	survivor.await("the bus", outsider.Connected)
	subject := outsider.Subject("routers")
	for cause, message := range map[string]string{"malformed": "\xd7\x01cut", "foreign": "hello", "newer": "\xd7\x63"} {
		if err := outsider.Conn().Publish(subject, []byte(message)); err != nil {
			t.Fatal(err)
		}
		survivor.awaitMetric("stoker_bus_dropped_total", 1, cause)
	}
	survivor.ok(chatPath, chat(words(4, 100)))
}

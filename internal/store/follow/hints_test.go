package follow

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

func TestHintsAgeInAStalledQueueAndNeverBlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hints, sent := NewHints(3), make(chan gauge.Prefetch, 4)
		var last <-chan struct{}
		for _, hint := range []gauge.Prefetch{{Tip: 1, Wait: 3, Worth: 1}, {Tip: 2, Wait: 1, Worth: 0.5}, {Tip: 3, Wait: 1, Worth: 4}} {
			last = hints.Put(hint, func(h gauge.Prefetch) { sent <- h })
		}
		if hints.Put(gauge.Prefetch{Tip: 4, Worth: 9}, nil) != nil {
			t.Error("a full queue took a hint")
		}
		time.Sleep(2 * time.Second)
		go hints.Run(t.Context())
		<-last
		if n, a, b := len(sent), <-sent, <-sent; n != 2 || a != (gauge.Prefetch{Tip: 1, Wait: 1, Worth: 1}) || b != (gauge.Prefetch{Tip: 3, Worth: 3}) {
			t.Errorf("%d were sent, first %+v and %+v", n, a, b)
		}
	})
}

func TestAReportOutlastsAResyncButNotItsStore(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "follow") // A socket's path must be short.
	check(err)
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", filepath.Join(dir, "s"))
	check(err)
	defer listener.Close()

	ids := make(chan string, 8)
	f := New(engine.Spec{Store: listener.Addr().String()}, 1, func([]kv.Event) {}, nil)
	f.OnReport(func(s gauge.Store) { ids <- s.ID })
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { f.Run(ctx) })

	var frame wire.Frame
	answer := func() net.Conn {
		conn, err := listener.Accept()
		check(err)
		t.Cleanup(func() { conn.Close() })
		check(frame.Read(conn, wire.MaxBody))
		_, err = conn.Write(wire.Frame{Type: wire.Speeds, Body: []byte(`{"id":"a"}`)}.Encode())
		check(err)
		if id := <-ids; id != "a" {
			t.Fatalf("the report has the id %q", id)
		}
		return conn
	}
	answer()
	f.Resync()
	conn := answer()

	<-f.Prefetch(gauge.Prefetch{From: "b", Tip: 1 << 63, Worth: 60})
	check(frame.Read(conn, wire.MaxBody))
	if hint, err := gauge.ParsePrefetch(frame.Body); err != nil || frame.Type != wire.Prefetch || hint.From != "b" || hint.Tip != 1<<63 {
		t.Errorf("the store got %q, of type %d", frame.Body, frame.Type)
	}
	for f.Prefetch(gauge.Prefetch{Worth: 60}) != nil { // It reads no more, until the socket and the queue are full.
	}
	conn.Close()
	if id := <-ids; id != "" {
		t.Errorf("the store has gone, and the report has the id %q", id)
	}
}

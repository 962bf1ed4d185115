package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
)

// stubRoutes returns the routes by which a router finds an engine.
func stubRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"object":"list","data":[{"id":%q,"object":"model"}]}`, routers.Model)
	})
	return mux
}

// startStub starts an engine that does no work. It answers at once, except that
// it holds a reply of more than one token open after the first.
func startStub() *httptest.Server {
	mux := stubRoutes()
	mux.HandleFunc("POST /v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		head, _ := io.ReadAll(io.LimitReader(r.Body, 100))
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n")
		if !strings.Contains(string(head), `"max_tokens":1,`) {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
		fmt.Fprint(w, "data: [DONE]\n\n")
	})
	return httptest.NewServer(mux)
}

func (b bench) memory() ([]measure.Row, error) {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return nil, err
	}
	open, err := os.ReadDir("/proc/self/fd") // Earlier cases leave idle connections.
	if err != nil {
		return nil, err
	}
	streams := int(min(10_000, (limit.Cur-uint64(len(open)))/2-500)) // Each takes two sockets.
	stub := startStub()
	defer stub.Close()
	var idle, each measure.Samples
	for range measure.Runs {
		r, err := routers.StartStoker(stub.URL, "--tokenizer", b.config.Tokenizer)
		if err != nil {
			return nil, err
		}
		before := r.RSS()
		after, err := b.holdStreams(r, streams)
		r.Close()
		if err != nil {
			return nil, err
		}
		idle, each = append(idle, before/1e6), append(each, (after-before)/float64(streams)/1e3)
	}
	dynamo, err := routers.Start(routers.Dynamo, engines, b.config)
	if err != nil {
		return nil, err
	}
	defer dynamo.Close()
	return []measure.Row{
		measure.Cost("idle with Qwen3's tokenizer, against the limit", "MB", idle, measure.Samples{80}, 1),
		measure.Cost("idle with Qwen3's tokenizer, against dynamo", "MB", idle, measure.Samples{dynamo.RSS() / 1e6}, 0),
		measure.Cost(fmt.Sprintf("each of %d open streams, against the limit", streams), "KB", each, measure.Samples{64}, 1),
	}, nil
}

// holdStreams returns the router's memory with n streams open, each of a 1,000-token prompt.
func (b bench) holdStreams(r *routers.Router, n int) (float64, error) {
	replies := make([]io.Closer, n)
	var group errgroup.Group
	group.SetLimit(16)
	for i, body := range b.Chats(n, 1000, 100) {
		group.Go(func() error {
			resp, err := chatAPI.open(r, body) //nolint:bodyclose // Closed below.
			if err != nil {
				return err
			}
			if replies[i] = resp.Body; resp.StatusCode != http.StatusOK {
				return fmt.Errorf("stream %d: %s", i, resp.Status)
			}
			_, err = resp.Body.Read(make([]byte, 1))
			return err
		})
	}
	err := group.Wait()
	rss := r.RSS()
	for _, reply := range replies {
		if reply != nil {
			reply.Close()
		}
	}
	return rss, err
}

// growth shows the cost of longer and longer new prompts, and what the longest does to short ones.
func (b bench) growth() (rows []measure.Row, err error) {
	stub := startStub()
	defer stub.Close()
	r, err := routers.StartStoker(stub.URL, "--tokenizer", b.config.Tokenizer)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	for _, tokens := range []int{10_000, 100_000, 1_000_000} {
		const total = 2_000_000
		result, err := chatAPI.alternate([]*routers.Router{r}, 1, func() [][]byte { return b.Chats(total/tokens, tokens, 1) })
		if err != nil {
			return nil, err
		}
		samples := result[r.Name]
		for i := range samples {
			samples[i] *= 1000 / float64(tokens)
		}
		rows = append(rows, measure.Alone(fmt.Sprintf("a new prompt of %d tokens", tokens), "CPU ns a token", samples))
	}
	for _, c := range []struct {
		name string
		huge int
	}{{"alone", 0}, {"while 1M-token prompts arrive back to back", 12}} {
		var samples measure.Samples
		for range measure.Runs {
			p99, err := b.shortLatency(r, b.Chats(c.huge, 1_000_000, 1))
			if err != nil {
				return nil, err
			}
			samples = append(samples, p99.Seconds()*1000)
		}
		rows = append(rows, measure.Alone("p99 of a short request, "+c.name, "ms", samples))
	}
	return rows, nil
}

// shortLatency sends short requests one by one, for as long as the others take and at least 300.
func (b bench) shortLatency(r *routers.Router, others [][]byte) (time.Duration, error) {
	var done atomic.Bool
	var group errgroup.Group
	group.Go(func() error {
		defer done.Store(true)
		_, err := chatAPI.cost(r, 1, others)
		return err
	})
	var times []time.Duration
	for len(times) < 300 || !done.Load() {
		body, start := routers.Chat(1, b.Message("user", 40)), time.Now()
		if err := chatAPI.send(r, body); err != nil {
			return 0, err
		}
		times = append(times, time.Since(start))
		time.Sleep(time.Millisecond)
	}
	return p99(times), group.Wait()
}

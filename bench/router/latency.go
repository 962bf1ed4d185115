package main

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
)

func p99(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)*99/100]
}

// addedRows compares Stoker with each peer by how much later their p99 is than that of a direct connection.
func (c costs) addedRows(work string, peers []string) []measure.Row {
	added, direct := costs{}, c[routers.Direct].Median()
	for name, samples := range c {
		for _, sample := range samples {
			added[name] = append(added[name], sample-direct)
		}
	}
	rows := []measure.Row{measure.Alone("p99 of "+work+", with no router", "µs", c[routers.Direct])}
	for _, peer := range peers {
		rows = append(rows, measure.Cost("added to p99 of "+work+", against "+peer, "µs", added[routers.Stoker], added[peer], 0))
	}
	return rows
}

// stampInterval is the simulated engines' time for a step with a few streams.
const stampInterval = 7 * time.Millisecond

var epoch = time.Now()

// startStamper starts an engine whose every token is the time at which it was written. Its streams step together, at this offset.
func startStamper(offset time.Duration) *httptest.Server {
	const chunk = `data: {"id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk","created":1700000000,"model":"m",` +
		`"choices":[{"index":0,"delta":{"content":"%d"},"logprobs":null,"finish_reason":null}]}` + "\n\n"
	mux := stubRoutes()
	mux.HandleFunc("POST "+chatAPI.path, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if !gjson.GetBytes(body, "stream").Bool() {
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprint(w, `{"choices":[{"index":0,"message":{"role":"assistant","content":"a"},"finish_reason":"length"}]}`)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for range gjson.GetBytes(body, "[max_tokens,max_completion_tokens].0").Int() { // A router may rename it.
			w.(http.Flusher).Flush()
			time.Sleep(stampInterval - (time.Since(epoch)+offset)%stampInterval)
			fmt.Fprintf(w, chunk, time.Since(epoch))
		}
		fmt.Fprint(w, chatAPI.end+"\n\n")
	})
	return httptest.NewServer(mux)
}

// requestDelays returns the p99 of a request's wall time, in microseconds. Requests go one at a time:
// more would saturate the client and the engines, whose queues would then hide the router's part.
func (b bench) requestDelays(peers []string) (costs, error) {
	const longestRun = 2 * time.Second // Some peers leave each reply waiting for a delayed acknowledgement.
	all, closeAll, err := startAll(append(peers, routers.Direct), b.start)
	if err != nil {
		return nil, err
	}
	defer closeAll()
	result := costs{}
	return result, inTurn(all, func() [][]byte { return b.Chats(1000, 40, 1) }, func(r *routers.Router, bodies [][]byte, counts bool) error {
		var delays []time.Duration
		for began := time.Now(); len(delays) < len(bodies) && time.Since(began) < longestRun; {
			start := time.Now()
			if err := b.api.send(r, bodies[len(delays)]); err != nil {
				return err
			}
			delays = append(delays, time.Since(start))
		}
		if counts {
			result[r.Name] = append(result[r.Name], float64(p99(delays).Microseconds()))
		}
		return nil
	})
}

// chunkDelays returns the p99 of the time from an engine's write of a token to the client's read, in microseconds.
// The simulated engines do not say when they write, so this load runs apart from the one that measures CPU time.
func (b bench) chunkDelays(peers []string) (costs, error) {
	const tokens = 128
	var urls []string
	for i := range engines {
		stamper := startStamper(time.Duration(i) * stampInterval / engines)
		defer stamper.Close()
		urls = append(urls, stamper.URL)
	}
	all, closeAll, err := startAll(append(peers, routers.Direct), func(name string) (*routers.Router, error) { return routers.StartBefore(name, urls) })
	if err != nil {
		return nil, err
	}
	defer closeAll()
	result := costs{}
	return result, inTurn(all, func() [][]byte { return b.Chats(openStreams, 40, tokens) }, func(r *routers.Router, bodies [][]byte, counts bool) error {
		var group errgroup.Group
		delays := make([]time.Duration, len(bodies)*tokens)
		for i, body := range bodies {
			group.Go(func() error { return readStamps(r, body, delays[i*tokens:][:tokens]) })
		}
		err := group.Wait()
		if counts {
			result[r.Name] = append(result[r.Name], float64(p99(delays).Microseconds()))
		}
		return err
	})
}

// readStamps fills delays with those of one stream's tokens.
func readStamps(r *routers.Router, body []byte, delays []time.Duration) error {
	resp, err := chatAPI.open(r, body)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	n := 0
	for lines := bufio.NewScanner(resp.Body); lines.Scan(); {
		_, rest, _ := strings.Cut(lines.Text(), `"content":"`)
		stamp, _, _ := strings.Cut(rest, `"`)
		if written, err := strconv.ParseInt(stamp, 10, 64); err == nil && n < len(delays) {
			delays[n] = time.Since(epoch) - time.Duration(written)
			n++
		}
	}
	if n < len(delays) {
		return fmt.Errorf("%s answered %s with %d tokens of %d", r.Name, resp.Status, n, len(delays))
	}
	return nil
}

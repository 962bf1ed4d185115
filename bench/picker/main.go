// Picker measures the CPU time of `stoker serve --picker` beside llm-d's endpoint picker, and beside
// a stub that reads nothing. All three speak TLS to one real Envoy. The engines are simulated.
package main

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

const (
	engines, replyTokens = 4, 1000
	// With this speed-up a reply's tokens come about 3 ms apart, each in a write of its own.
	speedup = 2
)

// loads are the numbers of conversations that take a turn at once. The more there are, the more tokens share a system call.
var loads = []int{8, 32}

func main() {
	flag.String("traces", "", "not used by this part")
	stub := flag.String("stub", "", "serve as the stub on this address, before the engines that follow")
	runs := flag.Int("runs", 3, "times that each picker is measured at each load")
	flag.Parse()
	routers.Main(func() error {
		if *stub != "" {
			return serveStub(*stub, flag.Args())
		}
		return run(*runs)
	})
}

func run(runs int) error {
	corpus, config, err := routers.LoadQwen()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join("bench", "out"), 0o755); err != nil {
		return err
	}
	config.Model, config.CacheTokens = routers.Model, 16<<20
	config.Coalesce, config.Speedup, config.Profile = time.Microsecond, speedup, model.DynamoMocker
	pickers, gateways := []*picker{{name: routers.Stoker}, {name: llmd}, {name: stubbed}}, map[string]envoytest.Gateway{}
	for _, p := range pickers {
		defer p.close()
		if err := p.start(config); err != nil {
			return err
		}
		gateways[p.name] = envoytest.Gateway{Pickers: []string{p.address}}
	}
	envoy, err := envoytest.Start(".cache/py", gateways)
	if err != nil {
		return err
	}
	defer envoy.Close()

	nextTurns := corpus.Conversations(slices.Max(loads))
	var warming errgroup.Group
	first := nextTurns(slices.Max(loads), 1)
	for _, p := range pickers {
		p.url = envoy.URLs[p.name]
		warming.Go(func() error { return p.warm(first) })
	}
	if err := warming.Wait(); err != nil {
		return err
	}
	idle := idleShares(pickers)
	var rows []measure.Row
	for _, load := range loads {
		turn := map[string]measure.Samples{}
		for range runs {
			bodies := nextTurns(load, replyTokens)
			for _, p := range pickers {
				began, before := time.Now(), p.CPU()
				if err := p.send(bodies, replyTokens); err != nil {
					return err
				}
				took := time.Since(began).Seconds()
				each := 1000 * ((p.CPU() - before).Seconds() - idle[p.name]*took) / float64(load)
				turn[p.name] = append(turn[p.name], each)
				fmt.Fprintf(os.Stderr, "%s: %d turns in %.1f s, with %.1f ms of CPU for each\n", p.name, load, took, each)
			}
		}
		work := fmt.Sprintf("a 100k-token turn with a 1,000-token reply, %d at once, against ", load)
		rows = append(rows, measure.Cost(work+llmd, "CPU ms", turn[routers.Stoker], turn[llmd], 5), measure.Cost(work+"a stub", "CPU ms", turn[routers.Stoker], turn[stubbed], 0))
	}
	idling := measure.Cost("idle, which is taken off the above, against llm-d", "CPU ms/s", measure.Samples{1000 * idle[routers.Stoker]}, measure.Samples{1000 * idle[llmd]}, 0)
	return measure.Report("picker", append(rows, idling))
}

// idleShares returns the share of a core that each picker uses with no requests, as for reading its engines' metrics.
func idleShares(pickers []*picker) map[string]float64 {
	time.Sleep(time.Second)
	shares, began := map[string]float64{}, time.Now()
	for _, p := range pickers {
		shares[p.name] = -p.CPU().Seconds()
	}
	time.Sleep(4 * time.Second)
	for _, p := range pickers {
		shares[p.name] = (shares[p.name] + p.CPU().Seconds()) / time.Since(began).Seconds()
	}
	return shares
}

// warm waits until the picker serves, and then begins the conversations.
func (p *picker) warm(bodies [][]byte) error {
	hello := [][]byte{routers.Chat(1, []byte(`{"role":"user","content":"Hello"}`))}
	for began := time.Now(); ; time.Sleep(200 * time.Millisecond) {
		if err := p.send(hello, 1); err == nil {
			break
		} else if time.Since(began) > 20*time.Second {
			return err
		}
	}
	time.Sleep(2 * time.Second) // For the rest of the engines, and Stoker's tokenizer.
	return p.send(bodies, 1)
}

// send sends the requests all at once, and checks that each reply is whole.
func (p *picker) send(bodies [][]byte, tokens int) error {
	var all errgroup.Group
	for _, body := range bodies {
		all.Go(func() error {
			resp, err := http.Post(p.url+"/v1/chat/completions", "application/json", bytes.NewReader(body))
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			reply, err := io.ReadAll(resp.Body)
			if err == nil && (bytes.Count(reply, []byte("data: ")) <= tokens || !bytes.HasSuffix(reply, []byte("data: [DONE]\n\n"))) {
				err = fmt.Errorf("%s: status %d, and a reply that is not whole: %.200q", p.name, resp.StatusCode, reply)
			}
			return err
		})
	}
	return all.Wait()
}

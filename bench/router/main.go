// Router measures the CPU time and memory of `stoker serve` beside Dynamo's
// frontend, smg, vllm-router and sglang-router. The engines are simulated.
package main

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const engines = 4

var proxies = []string{routers.SMG, routers.VLLMRouter, routers.SGLangRouter}

type bench struct {
	*routers.Corpus
	config mock.Config
	api    api
}

func main() {
	flag.String("traces", "", "not used by this part")
	only := flag.String("only", "", "run one case: short, new, turn, chunk, streams (with -against), memory, growth or models")
	flag.StringVar(&routers.OtherBinary, "against", "", "another build of stoker, whose CPU time to compare with in place of the peers'")
	flag.Parse()
	routers.Main(func() error { return run(*only) })
}

func run(only string) error {
	corpus, config, err := routers.LoadQwen()
	if err != nil {
		return err
	}
	config.CacheTokens, config.NoDelay = 1<<20, true
	b := bench{Corpus: corpus, api: chatAPI, config: config}
	if only == "models" || only == "" && routers.OtherBinary == "" {
		fmt.Fprintln(os.Stderr, "measuring: models")
		rows, err := b.byModel()
		if err == nil {
			err = measure.Report("router-models", rows)
		}
		if err != nil || only != "" {
			return err
		}
	}
	var rows []measure.Row
	for _, c := range []struct {
		name string
		run  func() ([]measure.Row, error)
	}{{"short", b.short}, {"new", b.newPrompt}, {"turn", b.nextTurn}, {"chunk", b.chunk}, {"streams", b.streams}, {"memory", b.memory}, {"growth", b.growth}} {
		if only == c.name || only == "" && (routers.OtherBinary == "" || c.name != "memory" && c.name != "growth") {
			fmt.Fprintln(os.Stderr, "measuring:", c.name)
			more, err := c.run()
			if err != nil {
				return err
			}
			rows = append(rows, more...)
		}
	}
	if routers.OtherBinary != "" {
		return measure.Report("router-against", rows)
	}
	return measure.Report("router", rows)
}

// compare starts Stoker and the peers, and alternates between them.
func (b bench) compare(peers []string, inFlight int, work ...func() [][]byte) (results []costs, err error) {
	if routers.OtherBinary != "" {
		peers = []string{routers.OtherBuild}
	}
	var all []*routers.Router
	for _, name := range append([]string{routers.Stoker}, peers...) {
		r, err := routers.Start(name, engines, b.config)
		if err != nil {
			return nil, err
		}
		defer r.Close()
		all = append(all, r)
	}
	for _, w := range work {
		result, err := b.api.alternate(all, inFlight, w)
		if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	return results, nil
}

func (b bench) short() ([]measure.Row, error) {
	results, err := b.compare(proxies, 8, func() [][]byte { return b.Chats(2000, 40, 1) })
	if err != nil {
		return nil, err
	}
	return results[0].rows("a short request", 2, proxies...), nil
}

const (
	newPromptWork = "a new 8k-token prompt"
	nextTurnWork  = "one more turn at 100k tokens"
	// With this many tokens of cache in each engine, the fleet holds all of nextTurns.
	allConversations = 8 << 20
)

func (b bench) newPrompts() [][]byte { return b.Chats(200, 8000, 1) }

func (b bench) newPrompt() ([]measure.Row, error) {
	results, err := b.compare([]string{routers.Dynamo, routers.SMG}, 8, b.newPrompts)
	if err != nil {
		return nil, err
	}
	if routers.OtherBinary != "" {
		return results[0].rows(newPromptWork, 0), nil
	}
	return append(results[0].rows(newPromptWork, 3, routers.Dynamo), results[0].rows(newPromptWork, 1, routers.SMG)...), nil
}

// nextTurns returns work that adds 200 tokens to each of 200 conversations, which began with 39 long messages.
func (b bench) nextTurns() func() [][]byte {
	const conversations = 200
	next := b.Conversations(conversations)
	return func() [][]byte { return next(conversations, 1) }
}

func (b bench) nextTurn() ([]measure.Row, error) {
	b.config.CacheTokens = allConversations
	results, err := b.compare([]string{routers.Dynamo}, 8, b.nextTurns())
	if err != nil {
		return nil, err
	}
	return results[0].rows(nextTurnWork, 3, routers.Dynamo), nil
}

// chunk is the cost of a 256-token reply less that of a one-token reply, over 255.
// Tokens come about 7 ms apart, each in a write of its own.
func (b bench) chunk() ([]measure.Row, error) {
	b.config.NoDelay, b.config.Coalesce = false, time.Microsecond
	results, err := b.compare(proxies, 32, func() [][]byte { return b.Chats(128, 40, 1) }, func() [][]byte { return b.Chats(32, 40, 256) })
	if err != nil {
		return nil, err
	}
	each := costs{}
	for name, samples := range results[1] {
		each[name] = slices.Clone(samples)
		for i := range samples {
			each[name][i] = (samples[i] - results[0][name].Median()) / 255
		}
	}
	return each.rows("a streamed chunk", 1, proxies...), nil
}

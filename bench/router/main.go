// Router measures the CPU time and memory of `stoker serve` beside Dynamo's
// frontend, smg, vllm-router and sglang-router. The engines are simulated.
package main

import (
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const engines, openStreams = 4, 32

type bench struct {
	*routers.Corpus
	config mock.Config
	api    api
}

func main() {
	flag.String("traces", "", "not used by this part")
	only := flag.String("only", "", "run one case: short, new, turn, stream, streams (with -against), memory, growth or models")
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
	}{{"short", b.short}, {"new", b.newPrompt}, {"turn", b.nextTurn}, {"stream", b.stream}, {"streams", b.streams}, {"memory", b.memory}, {"growth", b.growth}} {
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

func (b bench) start(name string) (*routers.Router, error) {
	return routers.Start(name, engines, b.config)
}

// compare starts Stoker and the goals' peers, and alternates between them.
func (b bench) compare(name string, inFlight int, work func() [][]byte, goals ...goal) ([]measure.Row, error) {
	all, closeAll, err := startAll(rivals(goals), b.start)
	if err != nil {
		return nil, err
	}
	defer closeAll()
	cpu, err := b.api.alternate(all, inFlight, work)
	if err != nil {
		return nil, err
	}
	return cpu.rows(name, goals), nil
}

func (b bench) short() ([]measure.Row, error) {
	const name = "a short request"
	goals := []goal{{peer: routers.SMG, share: 0.4, everyRun: true}, {peer: routers.VLLMRouter, share: 0.5}, {peer: routers.SGLangRouter, share: 0.5}}
	rows, err := b.compare(name, 8, func() [][]byte { return b.Chats(2000, 40, 1) }, goals...)
	if err != nil {
		return nil, err
	}
	delays, err := b.requestDelays(rivals(goals))
	return append(rows, delays.addedRows(name, rivals(goals))...), err
}

const (
	newPromptWork = "a new 8k-token prompt"
	nextTurnWork  = "one more turn at 100k tokens"
	// With this many tokens of cache in each engine, the fleet holds all of nextTurns.
	allConversations = 8 << 20
)

func (b bench) newPrompts() [][]byte { return b.Chats(200, 8000, 1) }

func (b bench) newPrompt() ([]measure.Row, error) {
	return b.compare(newPromptWork, 8, b.newPrompts, goal{peer: routers.Dynamo, share: 1.0 / 3}, goal{peer: routers.SMG, share: 0.75})
}

// nextTurns returns work that adds 200 tokens to each of 200 conversations, which began with 39 long messages.
func (b bench) nextTurns() func() [][]byte {
	const conversations = 200
	next := b.Conversations(conversations)
	return func() [][]byte { return next(conversations, 1) }
}

func (b bench) nextTurn() ([]measure.Row, error) {
	b.config.CacheTokens = allConversations
	return b.compare(nextTurnWork, 8, b.nextTurns(), goal{peer: routers.Dynamo, share: 1.0 / 3})
}

// stream is the cost of a whole reply of 256 tokens, which come about 7 ms apart, each in a write of its own.
func (b bench) stream() ([]measure.Row, error) {
	b.config.NoDelay, b.config.Coalesce = false, time.Microsecond
	goals := []goal{{peer: routers.SMG, share: 0.55}, {peer: routers.BareRelay, share: 1.25}, {peer: routers.VLLMRouter, share: 1}, {peer: routers.SGLangRouter, share: 1}}
	rows, err := b.compare("a 256-token stream", openStreams, func() [][]byte { return b.Chats(openStreams, 40, 256) }, goals...)
	if err != nil {
		return nil, err
	}
	delays, err := b.chunkDelays(rivals(goals))
	return append(rows, delays.addedRows("a chunk", rivals(goals))...), err
}

package mock

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-zeromq/zmq4"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// A mirror is an index that follows a mock's events, as a router's would.
type mirror struct{ *index.Index }

func (m mirror) Reset(rank uint32)            { m.RemoveRank(kv.Source{Rank: rank}) }
func (mirror) Layout(int, bool, gauge.Hybrid) {}

func follow(t *testing.T, s *Server) mirror {
	t.Helper()
	spec, err := engine.ParseSpec(s.URL())
	if err != nil {
		t.Fatal(err)
	}
	info, err := engine.NewClient(spec, nil).Probe(t.Context())
	if c := s.Config(); err != nil || info.Kind != engine.VLLM || info.BlockSize != c.BlockSize || info.CapacityTokens != c.CacheTokens ||
		len(info.Sources) != c.Ranks {
		t.Fatalf("probing gave %+v, %v", info, err)
	}
	m := mirror{index.New(index.Config{})}
	ctx, stop := context.WithCancel(t.Context())
	var streams sync.WaitGroup
	for _, source := range info.Sources {
		streams.Go(func() { engine.NewStream(engine.StreamConfig{Source: source, Spec: spec, Sink: m}).Run(ctx) })
	}
	t.Cleanup(func() { stop(); streams.Wait() })
	testenv.Await(t, "subscribers", func() bool { return s.Stats().Subscribers == len(info.Sources) })
	return m
}

func TestEventsMirrorTheCache(t *testing.T) {
	s := start(t, Config{
		Listen: "127.0.0.1:" + testenv.Port(t), Events: testenv.Endpoints(t, 2), Replay: testenv.Endpoints(t, 2),
		NoDelay: true, BlockSize: 16, CacheTokens: 21 * 16, Ranks: 2, Adapters: []string{"x"},
	})
	rank := kv.Source{Rank: 1}
	// Each request leaves ten blocks: eight of prompt and two of output.
	serve := func(word string, hasher kv.Hasher) []kv.LocalHash {
		fields := fmt.Sprintf(`,"max_tokens":33,"return_token_ids":true,"model":%q,"cache_salt":%q`, hasher.Adapter, hasher.Salt)
		choice := ask(t, s, "/v1/completions", completionOf(word, 128, fields), engine.RankHeader, "1").Get("choices.0")
		var tokens []uint32
		for _, id := range choice.Get("[prompt_token_ids,token_ids].@flatten").Array() {
			tokens = append(tokens, uint32(id.Uint()))
		}
		hasher.BlockSize = 16
		return hasher.AppendSaltedOnce(nil, tokens)
	}
	early := serve("the", kv.Hasher{Salt: "s"})
	m := follow(t, s)
	holds := func(what string, blocks int, hashes []kv.LocalHash) {
		t.Helper()
		testenv.Await(t, what, func() bool { return m.Overlap(rank, hashes).Device == blocks })
	}
	holds("a replay on joining", 10, early)
	s.DropEvents(1)
	holds("a replay after a gap", 10, serve("of", kv.Hasher{Adapter: "x", Salt: "s"}))
	last := serve("to", kv.Hasher{})
	holds("the third prompt", 10, last)
	holds("an eviction", 1, early)
	ask(t, s, "/reset_prefix_cache", "{}")
	holds("a reset", 0, last)

	holds("the prompt again", 10, serve("to", kv.Hasher{}))
	s, err := s.Restart()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	holds("a prompt after a restart", 10, serve("in", kv.Hasher{}))
	holds("the restart", 0, last)
}

func TestEventsReachLibzmq(t *testing.T) {
	s := start(t, Config{NoDelay: true, BlockSize: 4, CacheTokens: 12, ReplayBatches: 2, LateClear: true})
	c := s.Config()
	local := strings.NewReplacer("*", "127.0.0.1")
	var out strings.Builder
	reader := exec.CommandContext(t.Context(), testenv.Python(t), "testdata/subscribe.py", local.Replace(c.Events[0]), local.Replace(c.Replay[0]))
	reader.Stdout, reader.Stderr = &out, &out
	if err := reader.Start(); err != nil {
		t.Fatal(err)
	}
	testenv.Await(t, "a subscriber", func() bool { return s.Stats().Subscribers == 1 })
	ask(t, s, "/v1/completions", `{"prompt":[1,2,3,4,5,6,7,8,9],"max_tokens":1,"cache_salt":"s"}`)
	ask(t, s, "/v1/completions", `{"prompt":[9,8,7,6,5],"max_tokens":1}`)
	ask(t, s, "/reset_prefix_cache", "{}")
	if got := s.Stats().Batches; got != 2 {
		t.Errorf("%d batches, want the clearing held back", got)
	}
	ask(t, s, "/v1/completions", `{"prompt":[1],"max_tokens":1}`)
	const want = `0 BlockStored [1, 2, 3, 4, 5, 6, 7, 8] [['s'], None]
1 BlockRemoved
1 BlockStored [9, 8, 7, 6] [None]
2 AllBlocksCleared
replayed [1, 2]
`
	if err := reader.Wait(); err != nil || out.String() != want {
		t.Errorf("%v:\n%s", err, out.String())
	}
}

func TestEngineConnectsToABoundSubscriber(t *testing.T) {
	subscriber := zmq4.NewSub(t.Context())
	defer subscriber.Close()
	if err := errors.Join(subscriber.SetOption(zmq4.OptionSubscribe, ""), subscriber.Listen("tcp://127.0.0.1:0")); err != nil {
		t.Fatal(err)
	}
	s := start(t, Config{NoDelay: true, Events: []string{"tcp://" + subscriber.Addr().String()}})
	testenv.Await(t, "a subscriber", func() bool { return s.Stats().Subscribers == 1 })
	ask(t, s, "/reset_prefix_cache", "{}")
	if message, err := subscriber.Recv(); err != nil || !strings.Contains(string(message.Bytes()), "AllBlocksCleared") {
		t.Errorf("got %v, %v", message, err)
	}
}

func TestLogLagsAndIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, begin := newEventLog(time.Second, logBatches), time.Now()
		payload := make([]byte, logBytes/2)
		for range 3 {
			log.add(payload)
		}
		early, more := log.since(0)
		<-more
		synctest.Wait()
		if late, _ := log.since(0); len(early) != 0 || len(late) != 2 || late[0].seq != 1 || time.Since(begin) != time.Second {
			t.Errorf("%d batches at once and %d after %v", len(early), len(late), time.Since(begin))
		}
	})
}

//go:build e2e

package e2e

import (
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// replyTokens fills two blocks, whatever the prompt's length.
const replyTokens = 3 * vllmBlockSize

// newHalfNode is newNode for an engine that has NIXL beside the connector.
func newHalfNode(t *testing.T, n int, role string) (*node, half) {
	m := newMachine(t, n)
	children := []fields{nixl("NixlConnector", role), (&blockStore{socket: m.path("socket")}).connector()}
	h := vllm{install: "vllm", on: m}.startHalf(t, role, "5600", fields{
		"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
		"kv_connector_extra_config": fields{"connectors": children},
	}, publishedEvents, "--kv-cache-memory-bytes=100000000", "--max-model-len=1024")
	return &node{machine: m, engine: storeEngine{h.server}}, h
}

// tokensFrom counts the prompts' tokens that came from a source: "host" is the store, and "p2p" is NIXL.
func (n *node) tokensFrom(t *testing.T, source string) int {
	return n.engine.counter(t, "prompt_tokens_cached_by_source_total", `source="`+source+`"`)
}

// TestSplitWithStores has a pair on two machines, each with a store that shares with the other.
func TestSplitWithStores(t *testing.T) {
	if !onOwnNetwork(t) {
		return
	}
	p, prefiller := newHalfNode(t, 1, prefill)
	d, decoder := newHalfNode(t, 2, decode)
	p.startStore(t, "--peer", d.peerAddress())
	d.startStore(t, "--peer", p.peerAddress())
	introduce(t, prefiller, decoder)
	r := startRouter(t, 2, "--disaggregate=always", "--worker", p.spec()+",role=prefill", "--worker", d.spec()+",role=decode")
	testenv.Await(t, "the link's speed", func() bool { return r.worker(p).FetchSpeed > 0 })

	whole := func(tokens int) int { return tokens / vllmBlockSize * vllmBlockSize }
	// split wants the prefiller to load so many tokens from its store, and the decoder to pull the whole prompt.
	split := func(t *testing.T, prompt []int, loaded int) {
		t.Helper()
		p.engine.emptyDevice(t)
		d.engine.emptyDevice(t)
		fromStore, fromPrefiller := p.tokensFrom(t, "host"), d.tokensFrom(t, "p2p")
		got := r.complete(t, prompt, nil)
		if n, m := p.tokensFrom(t, "host")-fromStore, d.tokensFrom(t, "p2p")-fromPrefiller; n != loaded || m != len(prompt) {
			t.Errorf("%d tokens were loaded and %d pulled, want %d and %d", n, m, loaded, len(prompt))
		}
		got.check(t, "a split turn", d.engine.complete(t, prompt, fresh()), loaded)
		checkLeases(t, prefiller, decoder)
	}
	// awaitSaved waits until the router knows of so many more tokens in a store.
	awaitSaved := func(t *testing.T, n *node, before, tokens int) {
		t.Helper()
		testenv.Await(t, "a store to have the blocks", func() bool { return r.worker(n).HostBlocks >= before+tokens/vllmBlockSize })
	}

	t.Run("the prefiller loads from its store", func(t *testing.T) {
		prompt, before := opening(200), r.worker(p).HostBlocks
		split(t, prompt, 0)
		awaitSaved(t, p, before, len(prompt))
		split(t, prompt, whole(len(prompt)))
	})

	t.Run("the prefiller fetches a reply from the decoder's store", func(t *testing.T) {
		prompt := opening(200)
		c := follow(t, prompt, r.complete(t, prompt, fields{"max_tokens": replyTokens}))
		c.history = whole(len(prompt) + replyTokens - 1)
		testenv.Await(t, "the router to plan a fetch", func() bool {
			reply, _ := post(t, r.admin+"/explain", nil, fields{"prompt": c.next})
			return reply.Get(`workers.#(id=="`+p.name+`").cached_tokens.fetched`).Int() > 0
		})
		split(t, c.next, c.history)
	})

	t.Run("a failed pull leaves nothing wrong in the store", func(t *testing.T) {
		f, prompt := startFront(t, prefiller, decoder), opening(200)
		want, first := p.engine.complete(t, prompt, fresh()), make(chan completion, 1)
		resume := awaitingBlocks(t, f, func() {
			go func() {
				got, err := f.stream(t.Context(), prompt, fields{"user": promptMark})
				if err != nil {
					t.Error(err)
				}
				first <- got
			}()
		})
		p.store.kill() // It has the right blocks, which must not stand in for the decoder's.
		f.serving(prefill).process.kill()
		resume()
		if got := <-first; !got.equals(want) {
			t.Errorf("got %+v, want the answer of %+v", got, want)
		}
		testenv.Await(t, "the failed pull to be counted", func() bool { return d.engine.counter(t, "nixl_num_failed_transfers_total", "") > 0 })
		d.engine.await(t, "the prompt to be saved", func() bool {
			d.engine.emptyDevice(t)
			got := d.engine.complete(t, prompt, nil)
			if !got.equals(want) {
				t.Fatalf("got %+v, want the answer of %+v", got, want)
			}
			return got.cached == whole(len(prompt))
		})
	})
}

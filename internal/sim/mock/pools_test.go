package mock

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// servePrompt runs a prompt of four blocks of 16 tokens, and a token more, and returns its blocks.
func servePrompt(t *testing.T, s *Server, word, rank string) (hashes []kv.LocalHash, cached int64) {
	t.Helper()
	reply := ask(t, s, "/v1/completions", completionOf(word, 65, `,"max_tokens":1,"return_token_ids":true`), engine.RankHeader, rank)
	var tokens []uint32
	for _, id := range reply.Get("choices.0.prompt_token_ids").Array() {
		tokens = append(tokens, uint32(id.Uint()))
	}
	return kv.Hasher{BlockSize: 16}.Append(nil, tokens), cachedTokens(reply)
}

func TestHostTierIsAnnouncedAndUsed(t *testing.T) {
	s := start(t, Config{NoDelay: true, BlockSize: 16, CacheTokens: 5 * 16, HostTokens: 10 * 16})
	m := follow(t, s)
	first, _ := servePrompt(t, s, "the", "0")
	holds := func(device, host int) {
		t.Helper()
		testenv.Await(t, fmt.Sprint(device, " device and ", host, " host blocks"), func() bool {
			overlap := m.Overlap(kv.Source{}, first)
			return overlap.Device == device && overlap.Host == host
		})
	}
	holds(4, 0)
	servePrompt(t, s, "of", "0")
	holds(0, 4)
	servePrompt(t, s, "to", "0")
	holds(0, 2)
	if _, cached := servePrompt(t, s, "the", "0"); cached != 32 {
		t.Errorf("%d tokens came from the host tier, want 32", cached)
	}
	holds(4, 0)
}

func TestControllerRoutes(t *testing.T) {
	s := start(t, Config{Speedup: 100, BlockSize: 16, CacheTokens: 20 * 16, Ranks: 2})
	m := follow(t, s)
	resetAll := func() int {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, s.URL()+"/pools/device/reset", nil)
		request.Close = true
		reply, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		defer reply.Body.Close()
		return reply.StatusCode
	}
	counts := func(want string) {
		t.Helper()
		if got := ask(t, s, "/pools/device", "").Get("[active_blocks,inactive_blocks,empty_blocks]").Raw; got != want {
			t.Errorf("active, inactive and empty blocks are %s, want %s", got, want)
		}
	}
	prompt, _ := servePrompt(t, s, "the", "0")
	servePrompt(t, s, "the", "1")
	counts("[0,8,32]")

	s.Pause()
	var running sync.WaitGroup
	running.Go(func() {
		if reply, err := send(t.Context(), s, "/v1/completions", completionOf("the", 17, `,"max_tokens":1`), engine.RankHeader, "1"); err == nil {
			reply.Body.Close()
		}
	})
	testenv.Await(t, "a running request", func() bool { return s.Stats().Running == 1 })
	if status := resetAll(); status != http.StatusConflict {
		t.Errorf("resetting a pool with active blocks gave %d", status)
	}
	counts("[2,7,31]")
	h := kv.AppendSequence(nil, prompt)
	got := ask(t, s, "/pools/device/reset", fmt.Sprintf(`{"sequence_hashes":[%d,"%d",7,7]}`, h[0], h[2])).Get("[reset_blocks,not_found,not_reset]").Raw
	if want := fmt.Sprintf(`[["%d"],["7"],["%d"]]`, h[2], h[0]); got != want {
		t.Errorf("reset, not found and not reset are %s, want %s", got, want)
	}
	s.Resume()
	running.Wait()
	testenv.Await(t, "the removals", func() bool {
		return m.Overlap(kv.Source{}, prompt).Device == 0 && m.Overlap(kv.Source{Rank: 1}, prompt).Device == 2
	})

	for _, body := range []string{"{}", "[", `{"sequence_hashes":[-1]}`, `{"sequence_hashes":["x"]}`} {
		if status, text := exchange(t, s, "/pools/device/reset", body); status != http.StatusBadRequest || !strings.Contains(text, "hash") {
			t.Errorf("%s gave %d: %s", body, status, text)
		}
	}
	counts("[0,2,38]")
	if status := resetAll(); status != http.StatusOK {
		t.Errorf("resetting an idle pool gave %d", status)
	}
	counts("[0,0,40]")
}

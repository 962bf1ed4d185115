package server_test

import (
	"net/url"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/store/storetest"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

func TestStoreEventsReachTheIndex(t *testing.T) {
	t.Run("directly", func(t *testing.T) {
		followStore(t, func(specs []string) *rig { return start(t, specs) })
	})
	t.Run("through agents", func(t *testing.T) {
		url := bustest.Start(t).URL
		followStore(t, func(specs []string) *rig {
			r := startCold(t, nil, joining(url))
			for _, spec := range specs {
				startAgent(t, url, spec)
				address, _, _ := strings.Cut(spec, ",")
				r.awaitState(id(address), health.Ready)
			}
			return r
		})
	})
}

func followStore(t *testing.T, startRouter func(specs []string) *rig) {
	tokens := make([]uint32, 8*16+1)
	for i := range tokens {
		tokens[i] = uint32(100 + i)
	}
	hashes := kv.Hasher{BlockSize: 16}.Append(nil, tokens)
	body := object{"model": builtin.Model, "prompt": tokens, "max_tokens": 1}
	engines, urls := startStoppable(t, 2, mock.Config{})
	a, b := id(urls[0]), id(urls[1])
	address, _ := url.Parse(urls[0])

	s := storetest.Start(t, true)
	// A's connector spells its address in another way, and B's runs another model.
	connect := func() storetest.Engine {
		s.Connect(wire.Engine{Worker: b, Model: "other"})
		return s.Connect(wire.Engine{Worker: "name", URL: "http://localhost:" + address.Port(), Model: "m"})
	}
	connector := connect()
	connector.Put(hashes[:4]...)

	r := startRouter([]string{urls[0] + ",store=" + s.Socket, urls[1] + ",store=" + s.Socket})
	sees := func(what string, device, host, disk int) {
		t.Helper()
		r.await(what, func() bool {
			got := r.cached(body, a)
			return got.Device == 16*device && got.Host == 16*host && got.Disk == 16*disk
		})
	}
	sees("blocks from before the router's start", 0, 4, 0)
	connector.Put(hashes[:6]...)
	sees("new blocks", 0, 6, 0)
	if got := r.cached(body, b); got != (admin.CachedTokens{}) {
		t.Errorf("an engine that cannot load the blocks is credited with %+v", got)
	}
	if _, err := s.ResetBlocks(t.Context(), kv.Host, kv.AppendSequence(nil, hashes)[4:]); err != nil {
		t.Fatal(err)
	}
	sees("blocks that are left on disk", 0, 4, 2)

	short := object{"model": builtin.Model, "prompt": tokens[:2*16+1], "max_tokens": 1}
	if got := r.ok("/v1/completions", short).worker(); got != a {
		t.Errorf("the request went to %s, not to the engine that can load it", got)
	}
	sees("the engine's own blocks", 2, 2, 2)

	s.Stop()
	sees("the device alone, with the store down", 2, 0, 0)
	s.Start()
	connect()
	sees("a warm restart", 2, 0, 4)

	restarted, err := engines[0].Restart()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(restarted.Close)
	sees("the store's blocks after the engine's restart", 0, 0, 6)

	if err := s.Reset(t.Context(), kv.Disk); err != nil {
		t.Fatal(err)
	}
	sees("a reset", 0, 0, 0)
}

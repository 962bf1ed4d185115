package store

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

func kindOf(name string, blockBytes int) wire.Kind {
	return wire.Kind{Namespace: engineOf(name, blockBytes).Namespace, BlockBytes: blockBytes}
}

func TestAnEngineLoadsEarlierKindsWhileTheStoreHasAny(t *testing.T) {
	s := open(t, pagesConfig(16, 16, newMemFolder()))
	first, second := connect(t, s, "first", 2*pageSize), connect(t, s, "second", pageSize)
	first.put("ab")
	second.put("abc")
	ok(t, s.Flush(t.Context()))
	first.Close()
	engine := engineOf("new", pageSize)
	engine.Earlier = []wire.Kind{kindOf("second", pageSize), kindOf("unmet", pageSize), kindOf("first", 2*pageSize)}
	c := client{must(s.Hello(engine)), t}
	held := func() string { return fmt.Sprint(c.Earlier()) }
	equal(t, "kinds held", held(), "[true false true]")
	for name, want := range map[string]int{"first": 2, "second": 3} {
		id, tiers := c.Lookup(keysOf(chain(name, "abcd")))
		equal(t, "blocks of "+name, len(tiers), want)
		ok(t, c.Release(id))
	}

	ok(t, s.Reset(t.Context(), kv.Host))
	equal(t, "with copies on disk", held(), "[true false true]")
	ok(t, s.Reset(t.Context(), kv.Disk))
	equal(t, "with no blocks, and one of the engines", held(), "[true false false]")
	second.Close()
	equal(t, "with neither", held(), "[false false false]")
}

func TestBadEarlierKindsAreRefused(t *testing.T) {
	s := open(t, pagesConfig(16, 16, newMemFolder()))
	for want, earlier := range map[string][]wire.Kind{
		"the limit is 8":                slices.Repeat([]wire.Kind{kindOf("old", 1)}, maxEarlier+1),
		"earlier: namespace must be 32": {{Namespace: "ab", BlockBytes: 1}},
		"earlier: block_bytes must be":  {kindOf("old", 0)},
	} {
		engine := engineOf("new", pageSize)
		engine.Earlier = earlier
		if _, err := s.Hello(engine); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

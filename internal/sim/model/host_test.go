package model

import (
	"maps"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

func TestHostTierGivesBackEvictedBlocks(t *testing.T) {
	const block, prompt = 1024, 4*1024 + 1
	const lastToken, recompute = 6 + 0.05 + 4096.5e-6, 6 + prompt*(0.05+prompt*0.5e-6)
	for _, c := range []struct {
		name       string
		hostTokens int
		speed      float64
		cached     int
		ms         float64
	}{
		{"a load takes its time", 16 * block, 100_000, 4096, 40.96 + lastToken},
		{"a load slower than prefill is skipped", 16 * block, 10_000, 0, recompute},
		{"a small tier has lost it too", 4 * block, 100_000, 0, recompute},
	} {
		tr := record(t, Config{BlockSize: block, CacheTokens: 5 * block, HostTokens: c.hostTokens, HostSpeed: c.speed})
		tr.serve(t, request(1, prompt, 1, block))
		tr.serve(t, request(2, prompt, 1, block))
		r, sent := request(1, prompt, 1, block), tr.now
		tr.serve(t, r)
		if took := tr.first[r] - sent; r.CachedTokens != c.cached || (took-time.Duration(c.ms*1e6)).Abs() > 10 {
			t.Errorf("%s: %d cached in %v, want %d in %v ms", c.name, r.CachedTokens, took, c.cached, c.ms)
		}
	}
}

func TestResetBlocks(t *testing.T) {
	tr, idle, running := record(t, Config{BlockSize: 4, CacheTokens: 400}), request(1, 13, 1, 4), request(1, 5, 100, 4)
	tr.serve(t, idle)
	hashes := kv.AppendSequence(nil, idle.Hashes)
	if inUse, events := tr.ResetBlocks(tr.now, hashes[2:]); len(inUse) != 1 || len(events) != 1 || events[0].Blocks[0] != tr.names[2] {
		t.Errorf("an idle engine gave %v and %+v", inUse, events)
	}
	if err := tr.Add(tr.now, running); err != nil {
		t.Fatal(err)
	}
	inUse, events := tr.ResetBlocks(tr.now, hashes)
	if want := map[kv.SequenceHash]bool{hashes[0]: true, hashes[1]: false}; !maps.Equal(inUse, want) || events != nil {
		t.Errorf("a busy engine gave %v and %+v, want %v", inUse, events, want)
	}
	if active, inactive, empty := tr.Blocks(); active != 2 || inactive != 0 || empty != 98 {
		t.Errorf("%d active, %d inactive and %d empty blocks", active, inactive, empty)
	}
	tr.events = nil
	if tr.step(); len(tr.events) != 1 || tr.events[0] != "removed [1]" {
		t.Errorf("the next step had the events %q", tr.events)
	}
}

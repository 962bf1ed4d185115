package engine

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tinylib/msgp/msgp"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

func blocks(ns ...int) (hashes []kv.EngineHash) {
	for _, n := range ns {
		hashes = append(hashes, kv.EngineHash(id(n)))
	}
	return hashes
}

func wantEvents(t *testing.T, name string, data []byte, want ...kv.Event) {
	t.Helper()
	got, err := new(decoder).decode(data, shape{})
	if err != nil || fmt.Sprintf("%+v", got.events) != fmt.Sprintf("%+v", want) {
		t.Errorf("%s: error %v\n got %+v\nwant %+v", name, err, got.events, want)
	}
}

func TestCapturedVLLM(t *testing.T) {
	const root, child = 7878042686567188777, 9755750999593914692
	h := kv.Hasher{BlockSize: 128}
	prompt := h.Append(nil, span(1000, 256))
	childEvent := kv.Event{HasParent: true, Parent: root, Blocks: []kv.EngineHash{child}, Hashes: prompt[1:]}
	arrays := []kv.Event{
		{Blocks: blocks(5), Hashes: kv.Hasher{BlockSize: 4}.Append(nil, span(1, 4))},
		{Kind: kv.Removed, Blocks: blocks(5)},
		{Kind: kv.Cleared},
	}
	want := map[string][]kv.Event{
		"root":        {{Blocks: []kv.EngineHash{root}, Hashes: prompt[:1]}},
		"child":       {childEvent},
		"child-again": {childEvent},
		"report-full": {{Blocks: []kv.EngineHash{root, child}, Hashes: prompt}},
		"salted": {{
			Blocks: []kv.EngineHash{1017770117608393790, 12576732240088777704},
			Hashes: kv.Hasher{BlockSize: 128, Salt: "tenant-a"}.AppendSaltedOnce(nil, span(1000, 256)),
		}},
		"decoded-block": {{Blocks: []kv.EngineHash{7342654681951427345}, Hashes: h.Append(nil, append(span(1005, 126), 260, 1125))}},
		"eviction": {
			{Kind: kv.Removed, Blocks: []kv.EngineHash{12953828493312442381}},
			{Blocks: []kv.EngineHash{14317822271213119088}, Hashes: h.Append(nil, span(1007, 128))},
		},
		"cleared":       {{Kind: kv.Cleared}},
		"bytes-hashes":  {{Blocks: []kv.EngineHash{0xd0f10cad6e0ec692}, Hashes: kv.Hasher{BlockSize: 32}.Append(nil, span(1000, 32))}},
		"arrays-0.10.2": arrays,
		"arrays-0.23.0": arrays,
	}
	payloads := captured(t)
	for name, events := range want {
		wantEvents(t, name, payloads[name], events...)
	}
}

var digestA, digestB = strings.Repeat("a1", 32), strings.Repeat("07", 32)

// meanings pairs events with what they mean, for blocks of 2 tokens.
func meanings() map[string]struct {
	in   list
	want []kv.Event
} {
	tokens := span(1, 4)
	base, adapted := kv.Hasher{BlockSize: 2}, kv.Hasher{BlockSize: 2, Adapter: "sql"}
	salted, both := kv.Hasher{BlockSize: 2, Salt: "s"}, kv.Hasher{BlockSize: 2, Adapter: "sql", Salt: "s"}
	a, b := kv.HashImage(digestA), kv.HashImage(digestB)
	run := func(hashes ...kv.LocalHash) []kv.Event { return []kv.Event{{Blocks: blocks(1, 2), Hashes: hashes}} }
	plain := run(base.Append(nil, tokens)...)
	onTier := func(tier kv.Tier) kv.Event { return kv.Event{Kind: kv.Removed, Tier: tier, Blocks: blocks(1)} }
	return map[string]struct {
		in   list
		want []kv.Event
	}{
		"keys in any order": {list{object{"block_size", 2, "token_ids", tokens, "new", object{"x", list{1}}, 7, 7, "block_hashes", list{id(1), id(2)}, "type", "BlockStored"}}, plain},
		"oldest array":      {list{list{"BlockStored", list{id(1), id(2)}, nil, tokens, 2, nil}}, plain},
		"longer array":      {list{list{"BlockStored", list{id(1), id(2)}, nil, tokens, 2, nil, "GPU", nil, nil, 0, "full_attention", nil, "new"}}, plain},
		"unknown type":      {list{object{"type", "BlockMoved", "block_hashes", list{9}}, list{"BlockMoved", 1}, stored(0, 1, tokens, 2)}, plain},
		"a chain is joined": {list{stored(0, 1, tokens[:2], 2), stored(1, 2, tokens[2:], 2)}, plain},
		"a fork is not": {list{stored(0, 1, tokens, 2), stored(1, 3, span(9, 2), 2)},
			append(plain, kv.Event{HasParent: true, Parent: blocks(1)[0], Blocks: blocks(3), Hashes: base.Append(nil, span(9, 2))})},
		"removals are joined by tier": {list{removed(3), removed(2), removed(1), removed(1, "medium", "CPU"), removed(1)},
			[]kv.Event{{Kind: kv.Removed, Blocks: blocks(3, 2, 1)}, onTier(kv.Host), onTier(kv.Device)}},
		"media": {list{removed(1, "medium", "cpu"), removed(1, "medium", "STORAGE"), removed(2, "medium", "TAPE"), removed(1, "medium", nil), removed(1, "medium", "EXTERNAL")},
			[]kv.Event{onTier(kv.Host), onTier(kv.Disk), onTier(kv.Device), onTier(kv.Disk)}},

		"adapter":                {list{stored(0, 1, tokens, 2, "lora_id", 3, "lora_name", "sql")}, run(adapted.Append(nil, tokens)...)},
		"adapter in keys":        {list{stored(0, 1, tokens, 2, "lora_name", "sql", "extra_keys", list{list{"sql"}, list{"sql"}})}, run(adapted.Append(nil, tokens)...)},
		"adapter by number only": {list{stored(0, 1, tokens, 2, "lora_id", 3)}, run(kv.Hasher{BlockSize: 2, Adapter: "\x003"}.Append(nil, tokens)...)},
		"salt named as the adapter": {list{stored(0, 1, tokens, 2, "lora_name", "sql", "extra_keys", list{list{"sql", "sql"}, list{"sql"}})},
			run(kv.Hasher{BlockSize: 2, Adapter: "sql", Salt: "sql"}.AppendSaltedOnce(nil, tokens)...)},
		"adapter, images and salt": {list{stored(0, 1, tokens, 2, "lora_name", "sql", "extra_keys", list{list{"sql", list{digestA, 0}, list{digestB, 1}, "s"}, list{"sql", list{digestB, -1}}})},
			run(both.Block(tokens[:2], a, b), adapted.Block(tokens[2:], b))},
		"images with no offsets": {list{stored(0, 1, tokens, 2, "extra_keys", list{list{digestA, "s"}, list{digestB}})},
			run(salted.Block(tokens[:2], a), base.Block(tokens[2:], b))},
		"prompt embeddings": {list{stored(0, 1, tokens, 2, "extra_keys", list{nil, list{[]byte("e")}})},
			run(base.Block(tokens[:2]), base.Block(tokens[2:], kv.HashImage("\xc4\x01e")))},

		"SGLang salts every event": {list{stored(0, 1, tokens[:2], 2, "cache_salt", "s"), stored(1, 2, tokens[2:], 2, "cache_salt", "s")}, run(salted.AppendSaltedOnce(nil, tokens)...)},
		"SGLang's request salt":    {list{stored(0, 1, tokens, 2, "request_cache_salt", "s", "cache_salt", "inner")}, run(salted.AppendSaltedOnce(nil, tokens)...)},
		"SGLang's null salt":       {list{stored(0, 1, tokens, 2, "cache_salt", "inner", "request_cache_salt", nil)}, plain},
		"SGLang's array salt":      {list{list{"BlockStored", list{id(1), id(2)}, nil, tokens, 2, nil, "GPU", object{"cache_salt", "s"}}}, run(salted.AppendSaltedOnce(nil, tokens)...)},
		"SGLang's pairs": {list{stored(0, 1, tokens, 2, "token_ids", list{list{1, 2}, list{2, 3}, list{3, 4}, list{4, 5}})},
			run(kv.Hasher{BlockSize: 2, Eagle: true}.Append(nil, span(1, 5))...)},
		"SGLang's reset empties its host pool": {list{removed(1, "medium", "CPU_PINNED"), cleared}, []kv.Event{onTier(kv.Host), {Kind: kv.Cleared}, {Kind: kv.Cleared, Tier: kv.Host}}},
		"vLLM's reset does not":                {list{removed(1, "medium", "CPU"), cleared}, []kv.Event{onTier(kv.Host), {Kind: kv.Cleared}}},

		"SGLang's back end with a name": {list{stored(0, 1, tokens, 2), stored(0, 1, tokens, 2, "medium", "CPU_PINNED", "ownership", "kvcr"), removed(1, "medium", "CPU_PINNED", "ownership", "kvcr"), removed(1, "medium", "CPU_PINNED", "ownership", nil)},
			append(plain, onTier(kv.Host))},
		"vLLM's tier with a name":       {list{removed(1, "medium", "CPU", "ownership", "kvcr")}, []kv.Event{onTier(kv.Host)}},
		"offloaded by name":             {list{stored(0, 1, tokens, 2, "medium", "CPU", "token_ids", list{}, "block_size", 0)}, []kv.Event{{Tier: kv.Host, Blocks: blocks(1, 2)}}},
		"offloaded in full":             {list{stored(0, 1, tokens, 2), stored(0, 1, tokens, 2, "medium", "CPU")}, append(plain, kv.Event{Tier: kv.Host, Blocks: blocks(1, 2), Hashes: plain[0].Hashes})},
		"offloaded in larger chunks":    {list{stored(0, 1, tokens, 2), stored(0, 2, tokens, 4, "medium", "CPU")}, plain},
		"partial block":                 {list{stored(0, 1, tokens, 2), stored(2, 3, span(5, 1), 1)}, plain},
		"window group first":            {list{stored(0, 1, tokens, 2, inGroup(0, "sliding_window")...), stored(0, 1, tokens, 2, inGroup(1, "full_attention")...), removed(1, "group_idx", 0), removed(2, "group_idx", 0)}, append(plain, states(kv.Stored, 1, 2), states(kv.Removed, 1, 2))},
		"window group of larger blocks": {list{stored(0, 9, tokens, 4, inGroup(0, "sliding_window")...), stored(0, 1, tokens, 2, inGroup(1, "full_attention")...)}, append(plain, states(kv.Stored, 9))},
		"window group alone":            {list{stored(0, 1, tokens, 2, inGroup(0, "sliding_window")...)}, plain},
		"two full groups":               {list{stored(0, 1, tokens, 2, inGroup(0, "mla_attention")...), stored(0, 1, tokens, 2, inGroup(1, "full_attention")...)}, plain},
		"state group":                   {list{stored(0, 9, tokens, 4, inGroup(0, "mamba")...), stored(0, 1, tokens, 2, inGroup(1, "full_attention")...)}, append(plain, states(kv.Stored, 9))},
		"skipped blocks":                {list{stored(0, 1, tokens, 2, "block_hashes", list{id(2)})}, nil},
	}
}

func TestMeanings(t *testing.T) {
	for name, c := range meanings() {
		wantEvents(t, name, payload(c.in...), c.want...)
	}
}

func TestPartialBlockBeforeAnyFullOne(t *testing.T) {
	probed := shape{layout: layout{blockSize: 8}}
	got := must(new(decoder).decode(payload(stored(0, 1, span(1, 2), 2, inGroup(0, "full_attention")...)), probed))
	if len(got.events) != 0 || got.ignored != 1 || got.shape.blockSize != 8 {
		t.Errorf("got %+v", got)
	}
}

func undecodable() map[string][]byte {
	good := payload(stored(0, 1, span(1, 4), 2))
	return map[string][]byte{
		"empty":          {},
		"JSON":           []byte(`[1.5, []]`),
		"one element":    encode(nil, list{1.5}),
		"cut":            good[:len(good)-9],
		"trailing bytes": append(slices.Clone(good), 0),
		"huge array":     []byte("\x92\x00\xdd\xff\xff\xff\xff"),
		"deep nesting":   bytes.Repeat([]byte{0x92}, 200_000),
		"no type":        payload(object{"block_hashes", list{1}}),
		"no hashes":      payload(object{"type", "BlockRemoved"}),
		"float hash":     payload(removed(1, "block_hashes", list{1.5})),
		"text tokens":    payload(stored(0, 1, span(1, 2), 2, "token_ids", list{"secret", "words"})),
		"triples":        payload(stored(0, 1, span(1, 1), 1, "token_ids", list{list{1, 2, 3}})),
		"no block size":  payload(stored(0, 1, span(1, 2), 2, "block_size", -2)),
		"short keys":     payload(stored(0, 1, span(1, 4), 2, "extra_keys", list{list{"secret"}})),
	}
}

func TestUndecodable(t *testing.T) {
	for name, data := range undecodable() {
		if _, err := new(decoder).decode(data, shape{}); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got the error %v", name, err)
		}
	}
}

func TestTokensOfEveryWidth(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		want := make([]uint32, random.IntN(100))
		data := msgp.AppendArrayHeader(nil, uint32(len(want)))
		for i := range want {
			want[i] = random.Uint32() >> random.IntN(33)
			if random.IntN(20) == 0 {
				data = msgp.AppendInt64(data, int64(want[i])) // Some encoders use the signed forms.
			} else {
				data = msgp.AppendUint32(data, want[i])
			}
		}
		after := bytes.Repeat([]byte{0xcd}, random.IntN(80))
		c := cursor{data: append(data, after...)}
		if got, _ := c.tokens(nil); !slices.Equal(got, want) || c.err != nil || len(c.data) != len(after) {
			t.Fatalf("got %v, error %v, %d bytes left; want %v", got, c.err, len(c.data), want)
		}
	}
}

func TestDecodingAllocatesNothing(t *testing.T) {
	payloads := captured(t)
	for name, c := range meanings() {
		payloads[name] = payload(c.in...)
	}
	var d decoder
	for name, data := range payloads {
		if n := testing.AllocsPerRun(10, func() { must(d.decode(data, shape{})) }); n != 0 {
			t.Errorf("%s: %v allocations", name, n)
		}
	}
}

// BenchmarkTokens compares our loop with the library's, on a mix of widths like that of real text.
func BenchmarkTokens(b *testing.B) {
	const n = 100_000
	random := rand.New(rand.NewPCG(1, 2))
	data, dst := msgp.AppendArrayHeader(nil, n), make([]uint32, n+1)
	for range n {
		data = msgp.AppendUint32(data, random.Uint32N([]uint32{200, 68_000, 68_000, 68_000, 68_000}[random.IntN(5)]))
	}
	for name, read := range map[string]func(){
		"ours": func() { (&cursor{data: data}).tokens(dst) },
		"msgp": func() {
			_, rest, _ := msgp.ReadArrayHeaderBytes(data)
			for i := range n {
				dst[i], rest, _ = msgp.ReadUint32Bytes(rest)
			}
		},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				read()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N)/n, "ns/token")
		})
	}
}

// FuzzDecode checks that what is accepted is well formed, and that a used
// decoder and one without the short cut for removals both agree with a fresh one.
func FuzzDecode(f *testing.F) {
	for _, data := range captured(f) {
		f.Add(data)
	}
	for _, c := range meanings() {
		f.Add(payload(c.in...))
	}
	for _, data := range undecodable() {
		f.Add(data[:min(len(data), 1000)])
	}
	for _, c := range stateCases() {
		f.Add(payload(c.in...))
	}
	var used decoder
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, known := range []shape{{}, {probedHybrid: gauge.Hybrid{Layers: gauge.Linear, Latest: true}}} {
			got, err := new(decoder).decode(data, known)
			heads := removalHeads
			removalHeads = nil
			slow, slowErr := used.decode(data, known)
			removalHeads = heads
			if (err == nil) != (slowErr == nil) || err == nil && fmt.Sprint(got) != fmt.Sprint(slow) {
				t.Fatalf("got %v, %v; the slow way gives %v, %v", got, err, slow, slowErr)
			}
			for _, event := range got.events {
				hashesFit := len(event.Hashes) == 0 || event.Kind == kv.Stored && len(event.Hashes) == len(event.Blocks)
				if err == nil && (!hashesFit || (event.Kind == kv.Cleared) != (len(event.Blocks) == 0)) {
					t.Fatalf("malformed: %+v", event)
				}
			}
		}
	})
}

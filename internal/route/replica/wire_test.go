package replica

import (
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

func encode(notes ...note) []byte {
	data := appendHeader(nil, 0xabc, 5)
	for _, n := range notes {
		data = n.append(data)
	}
	return data
}

func everyKind() []note {
	req := route.Request{Model: "a", Tenant: "t", Stream: true, Priority: -100, MaxTokens: 7, Prompts: []route.Prompt{
		{Space: space, Tokens: 33, Counted: true, Hashes: []kv.LocalHash{1, 1 << 63}, Exact: 1},
	}}
	pinned := req
	pinned.Pin, pinned.Light = "0", true
	return []note{
		{kind: arrived, id: 1, request: req},
		{kind: sent, id: 1, worker: "0", rank: 3},
		{kind: started, id: 2, worker: "0", request: pinned},
		{kind: firstToken, id: 2},
		{kind: ended, id: 1, outcome: served},
		{kind: state, live: []progress{{2, decoding}, {40, waiting}}},
		{kind: left},
	}
}

func TestAHalfRidesAboveItsRank(t *testing.T) {
	notes := []note{{kind: sent, id: 1, worker: "0", rank: 3, half: route.PrefillHalf}, {kind: sent, id: 2, worker: "0", half: route.DecodeHalf}}
	data := encode(notes...)
	if got, want := hex.EncodeToString(data[9:]), "0201013083808008"+"0202013080808010"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if m, err := decode(data); err != nil || !reflect.DeepEqual(m.notes, notes) {
		t.Errorf("decoded %+v, %v", m, err)
	}
}

func TestTheLayoutIsAsDocumented(t *testing.T) {
	const request = "0161 0174 %s 00 07 01  016d 10 00 21 01 01 02 0100000000000000 0000000000000080"
	want := "bc0a000000000000 05" + "01 01" + strings.Replace(request, "%s", "01", 1) + "02 01 0130 03" +
		"03 02 0130 00" + strings.Replace(request, "%s", "07", 1) + "04 02" + "05 01 01 0a 00" + "06 00 02 0b 9901" + "07 00"
	data := encode(everyKind()...)
	if got := hex.EncodeToString(data); got != strings.ReplaceAll(want, " ", "") {
		t.Errorf("got %s\nwant %s", got, want)
	}
	if m, err := decode(data); err != nil || !reflect.DeepEqual(m, message{0xabc, 5, everyKind()}) {
		t.Errorf("decoded %+v, %v", m, err)
	}
}

func TestAMalformedMessageChangesNothing(t *testing.T) {
	w := newWorld(t, 1, 1)
	good := everyKind()[2]
	good.request.Model = "m"
	whole := encode(good, everyKind()[0])
	bad := [][]byte{
		nil, whole[:8], encode(good, note{kind: 99}),
		encode(good, note{kind: state, live: []progress{{2, waiting}, {2, waiting}}}),
		append(encode(good), byte(sent), 1, 0xff, 0xff, 0x7f),
		append(encode(good), strings.Repeat("\x04\x01", maxNotes)...),
	}
	for cut := len(encode(good)) + 1; cut < len(whole); cut++ {
		bad = append(bad, whole[:cut])
	}
	for _, data := range bad {
		if err := w.nodes[0].Receive(w.now, data); err == nil || w.nodes[0].Stats() != (Stats{}) {
			t.Fatalf("%.100x gave %v and %+v", data, err, w.nodes[0].Stats())
		}
	}
	if w.deliver(letter{w.nodes[0], encode(good)}); w.nodes[0].status().Mirrored != 1 {
		t.Error("the good note alone is not taken either")
	}
}

func TestHugeRequestsFitTheBus(t *testing.T) {
	w, long := newWorld(t, 2, 1), strings.Repeat("x", 1<<20)
	req := request(1)
	req.Tenant, req.Prompts[0].Hashes = long, make([]kv.LocalHash, 1<<18)
	for range 2 * maxPrompts {
		req.Prompts = append(req.Prompts, route.Prompt{Space: route.Space{Model: long}, Hashes: make([]kv.LocalHash, 1<<13)})
	}
	for range 3 {
		w.submit(w.nodes[0], req)
	}
	w.post()
	for _, l := range w.mail {
		if len(l.data)+batchBytes > bus.MaxPayload {
			t.Errorf("a message of %d bytes might not fit after other notes", len(l.data))
		}
	}
	if w.settle(); w.nodes[1].Stats().Requests != 3 {
		t.Errorf("%+v", w.nodes[1].Stats())
	}
}

func FuzzReceive(f *testing.F) {
	notes := everyKind()
	notes[0].request.Model, notes[1].rank, notes[2].request.Model = "m", 0, "m"
	f.Add(encode(notes...))
	f.Add(encode(notes[:4]...))
	f.Fuzz(func(t *testing.T, data []byte) {
		w := newWorld(t, 1, 2)
		n := w.nodes[0]
		_ = n.Receive(w.now, data)
		w.pass(expiry + BeatInterval)
		if c := w.submit(n, request(1)); c.Reservation == nil || n.status().Mirrored+n.blocks != 0 {
			t.Fatalf("the router is left with %+v, and answers %v", n.status(), c.err)
		}
	})
}

func TestDialectsTravelOnlyWhenASpaceHasSeveral(t *testing.T) {
	prompts := []route.Prompt{{Space: space, Dialect: 7, Hashes: []kv.LocalHash{1}}, {Space: space, Dialect: 1 << 63, Hashes: []kv.LocalHash{2}}}
	carried := func(prompts []route.Prompt) []route.Prompt {
		m, err := decode(encode(note{kind: arrived, id: 1, request: route.Request{Prompts: prompts}}))
		if err != nil {
			t.Fatal(err)
		}
		return m.notes[0].request.Prompts
	}
	if got := carried(prompts); !reflect.DeepEqual(got, prompts) {
		t.Errorf("got %+v", got)
	}
	if got := carried(prompts[:1]); len(got) != 1 || got[0].Dialect != 0 {
		t.Errorf("got %+v", got)
	}
}

func TestAClassCrossesTheWireAsItsMark(t *testing.T) {
	r := reader{rest: appendRequest(nil, &route.Request{Model: "a", Class: "batch", Stream: true})}
	if got := r.request(""); r.err != nil || !got.Stream || got.Light || got.ClassMark != route.ClassMark("batch") || got.ClassMark == 0 {
		t.Errorf("got %+v, %v", got, r.err)
	}
}

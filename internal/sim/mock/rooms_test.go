package mock

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// room returns the fields with which both halves meet.
func (e pair) room(room string) string {
	port := ask(e, e.p, "/server_info", "").Get("disaggregation_bootstrap_port").Int()
	return fmt.Sprintf(`,"bootstrap_host":"127.0.0.1","bootstrap_port":%d,"bootstrap_room":%s`, port, room)
}

func TestSGLangPairAnswersAsOneEngine(t *testing.T) {
	e := startPair(t, Config{Engine: SGLang, Ranks: 2})
	for i, a := range shapes {
		word := []string{"the", "of", "and", "to"}[i]
		for _, cached := range []int64{0, 96} {
			body := a.body(word, 8, e.room("9223372036854775806")+`,"routed_dp_rank":1,"disagg_prefill_dp_rank":1`)
			prefill := begin(t, e.p, a.path, body)
			testenv.Await(t, "the prefiller to wait", func() bool { return e.p.Handovers().Awaiting == 1 })
			reply, want := ask(t, e.d, a.path, body), e.right(a, word)
			if reply.Get(a.text).Str != want || want == "" || reply.Get(a.cached).Int() != cached {
				t.Errorf("%s: got %s, want %q and the prefiller's hit of %d", a.path, reply, want, cached)
			}
			if _, first := prefill.reply(); first.Get(a.text).Str != " "+strings.Fields(want)[0] {
				t.Errorf("%s: the prefiller gave %s, want the first word of %q", a.path, first, want)
			}
			testenv.Await(t, "the room to close", func() bool { return e.p.Handovers().Rooms == 0 })
		}
	}
	if p, d := e.p.RankStats(1), e.d.RankStats(1); p.Served != 8 || d.Served != 8 || d.CachedTokens != 0 {
		t.Errorf("the second ranks have %+v and %+v", p, d)
	}
	if !ask(t, e.p, "/reset_prefix_cache", "{}").Get("success").Bool() {
		t.Error("the prefiller still holds blocks")
	}
	for s, want := range map[*Server]string{e.p: "prefill", e.d: "decode", e.alone: "null"} {
		if got := ask(t, s, "/server_info", "").Get("disaggregation_mode").Str; got != want {
			t.Errorf("the mode is %q, want %q", got, want)
		}
		ask(t, s, "/health", "")
	}
}

func TestSGLangBatchesAndOverrides(t *testing.T) {
	e := startPair(t, Config{Engine: SGLang, HeaderOverrides: true})
	const batch = `{"prompt":[" the"," of"]%s}`
	for _, rooms := range []string{"[5,9]", "20"} {
		body := fmt.Sprintf(batch, e.room(rooms))
		prefill := begin(t, e.p, completionsPath, body)
		if got, want := ask(t, e.d, completionsPath, body).Get("choices").Raw, ask(t, e.alone, completionsPath, fmt.Sprintf(batch, "")).Get("choices").Raw; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		prefill.reply()
	}
	begin(t, e.p, chatPath, chatShape.body("of", 8, e.room("1")))
	reply := ask(t, e.d, chatPath, chatShape.body("the", 8, e.room("2")), "X-Override-Bootstrap-Room", "1")
	if want := e.right(chatShape, "of"); reply.Get(chatShape.text).Str != want {
		t.Errorf("got %s, want the other room's %q", reply, want)
	}
}

func TestSGLangServesNothingAlone(t *testing.T) {
	e := startPair(t, Config{Engine: SGLang})
	for _, s := range []*Server{e.p, e.d} {
		for _, fields := range []string{"", `,"stream":true`, `,"n":2` + e.room("1")} {
			if status, text := exchange(t, s, chatPath, chatShape.body("the", 8, fields)); status != http.StatusBadRequest {
				t.Errorf("%s, with %s: %d %s", s.Config().Role, fields, status, text)
			}
		}
	}
	ask(t, e.p, chatPath, chatShape.body("the", 1, ""))
}

func TestSGLangMissingHalves(t *testing.T) {
	t.Run("each waits until its client leaves", func(t *testing.T) {
		e := startPair(t, Config{Engine: SGLang})
		prefill, decode := begin(t, e.p, chatPath, chatShape.body("the", 8, e.room("1"))), begin(t, e.d, chatPath, chatShape.body("the", 8, e.room("2")))
		e.await(e.p, Handovers{Rooms: 2, Awaiting: 1})
		if queues := ask(t, e.d, "/v1/loads", "").Get("loads.0.disaggregation"); queues.Get("decode_transfer_queue_reqs").Int() != 1 || queues.Get("mode").Str != "decode" {
			t.Errorf("the decoder's queues are %s", queues)
		}
		prefill.hangUp()
		decode.hangUp()
		e.await(e.p, Handovers{})
		e.await(e.d, Handovers{})
	})
	t.Run("or its time is up", func(t *testing.T) {
		e := startPair(t, Config{Engine: SGLang, Lease: time.Millisecond})
		for i, s := range []*Server{e.p, e.d} {
			if status, text := exchange(t, s, chatPath, chatShape.body("the", 8, e.room(fmt.Sprint(i)))); status != http.StatusInternalServerError {
				t.Errorf("%s: %d %s", s.Config().Role, status, text)
			}
		}
	})
	t.Run("a dead prefiller is the client's fault on Responses", func(t *testing.T) {
		e := startPair(t, Config{Engine: SGLang})
		room := e.room("1")
		e.p.Close()
		for i, want := range []int{500, 500, 400, 500} {
			if status, text := exchange(t, e.d, shapes[i].path, shapes[i].body("the", 8, room)); status != want {
				t.Errorf("%s: %d %s", shapes[i].path, status, text)
			}
		}
	})
	t.Run("the decoder leaves during the prefill", func(t *testing.T) {
		e := startPair(t, Config{Engine: SGLang})
		e.p.Pause()
		body := chatShape.body("the", 8, e.room("1"))
		prefill, decode := begin(t, e.p, chatPath, body), begin(t, e.d, chatPath, body)
		testenv.Await(t, "the prefill to start", func() bool { return e.p.Stats().Running == 1 })
		decode.hangUp()
		testenv.Await(t, "the decoder to leave", func() (left bool) {
			r := e.p.ranks[0]
			r.do(func() { left = !r.rooms[1].present[decodeSide] })
			return left
		})
		e.p.Resume()
		if status, reply := prefill.reply(); status != http.StatusInternalServerError {
			t.Errorf("%d %s", status, reply)
		}
		e.await(e.p, Handovers{})
	})
	t.Run("a prefiller off its room's rank must be told so", func(t *testing.T) {
		e := startPair(t, Config{Engine: SGLang, Ranks: 2})
		if _, text := exchange(t, e.p, chatPath, chatShape.body("the", 8, e.room("2")), "X-Data-Parallel-Rank", "1"); !strings.Contains(text, "conflict") {
			t.Errorf("got %s", text)
		}
	})
}

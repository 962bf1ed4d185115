package profile

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

const edited = `{
  "block_size": 32.0,
  "timing_ms": {"request": 30, "prefill_token": 0.2, "step": 10},
  "workers": [{"cache_tokens": 1e+06}, {"role": "both", "ranks": "2", "decode_pace": 1.5}]
}`

func TestAnEditedFileHasDefaults(t *testing.T) {
	want := &Profile{BlockSize: 32, Timing: Timing{Request: 30, PrefillToken: 0.2, Step: 10}, Workers: []Member{
		{Ranks: 1, CacheTokens: 1e6, PrefillPace: 1, DecodePace: 1}, {Role: "both", Ranks: 2, PrefillPace: 1, DecodePace: 1.5},
	}}
	if got, err := Parse([]byte(edited)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestErrorsNameTheCause(t *testing.T) {
	with := func(old, new string) string { return strings.Replace(edited, old, new, 1) }
	for text, want := range map[string]string{
		" ":                                 "empty",
		`{"error":{"message":"no token"}}`:  `refusal: "no token"`,
		`{"problem":"nothing yet"}`:         `refusal: "nothing yet"`,
		"[]":                                "a profile must be an object",
		with("10}", "10,}"):                 "line 3: not the JSON",
		with(`"step"`, `"request"`):         `line 3: "request" is given twice`,
		with("cache_tokens", "cache-token"): `line 4: unknown key "cache-token"; the nearest known one is cache_tokens`,
		with("1e+06", `"500k"`):             "line 4: workers/0/cache_tokens must be a whole number",
		with("1e+06", `"500.000"`):          "line 4: workers/0/cache_tokens must be a whole number",
		with("0.2", `"0.2ms"`):              "line 3: timing_ms/prefill_token must be a number",
		with(`, "step": 10`, ""):            "timing_ms/step is missing",
		with("0.2", "-1"):                   "timing_ms/prefill_token must be from",
		with("1e+06", "16"):                 "workers/0/cache_tokens must be from 32",
		with("1.5", "0"):                    "workers/1/decode_pace is missing or 0",
		with("both", "all"):                 "workers/1/role: a role is",
		with(`"2"`, "4096"):                 "the number of ranks",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func learned(id, model string, role gauge.Role, u speed.Usage, seconds float64) route.Learned {
	w := route.Learned{Speed: speed.NewModel(), DecodePace: 1}
	if u[speed.PerToken] > 0 {
		w.PrefillPace = 1
	}
	w.ID, w.Ranks, w.Space, w.Models, w.Pairing.Role = id, 1, route.Space{Model: model, BlockSize: 16}, []string{model + "-lora"}, role
	pace := speed.NewPace()
	for range 50 {
		w.Speed.Learn(u, seconds, &pace)
	}
	return w
}

func TestEachRoleGivesTheSpeedThatItKnows(t *testing.T) {
	workers := []route.Learned{
		learned("p", "a", gauge.Prefill, speed.Usage{speed.PerToken: 1000}, 0.5), learned("d", "a", gauge.Decode, speed.Usage{speed.PerStep: 100}, 2),
		learned("idle", "b", gauge.NoRole, speed.Usage{}, 0),
	}
	p, err := Of(workers, "a-lora")
	if err != nil || p.Model != "a" || len(p.Workers) != 2 || p.SplitFlow != "vllm" ||
		p.Timing.PrefillToken < 0.49 || p.Timing.PrefillToken > 0.51 || p.Timing.Step < 19.5 || p.Timing.Step > 20.5 {
		t.Fatalf("got %+v, %v", p, err)
	}
	text, _ := json.Marshal(p)
	if back, err := Parse(text); err != nil || !reflect.DeepEqual(back, p) {
		t.Errorf("%s came back as %+v, %v", text, back, err)
	}
	for name, want := range map[string]error{"": ErrAmbiguous, "b": ErrUnlearned, "c": ErrUnknown} {
		if _, err := Of(workers, name); !errors.Is(err, want) {
			t.Errorf("%q: got %v, want %v", name, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(edited)
	f.Add(`{"model":"m","no_events":true,"notes":["a"],"split_flow":"sglang","workers":[null]}`)
	f.Fuzz(func(t *testing.T, text string) {
		p, err := Parse([]byte(text))
		if err == nil && (p.Workers[0].Ranks < 1 || !(p.Timing.Step > 0)) || err != nil && strings.Contains(err.Error(), "\n") {
			t.Errorf("got %+v, %q", p, err)
		}
	})
}

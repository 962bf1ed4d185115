package wire

import (
	"encoding/binary"
	"reflect"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/kv"
)

func TestRoutersLearnHowAnEngineMakesPrompts(t *testing.T) {
	sent := monitor.Description{BlockSize: 16, Info: engine.Info{
		Kind: engine.VLLM, Version: "0.36.0", Ranks: 1, HeaderRank: 4, BlockSize: 16, Models: []engine.Model{{ID: "m", JSON: []byte("{}")}},
		Rules:    prompt.Rules{Server: prompt.VLLMRust, Release: "0.36.0", Defaults: `{"thinking":true}`},
		Template: "{{ messages }}", Broken: []string{"/metrics: 500"},
		Pairing: gauge.Pairing{Role: gauge.Prefill, Build: gauge.Build{AtOnce: true, Engine: "vllm", Release: "0.36.0", Model: "m", Transfer: "t"}}, BootstrapPort: 8998, RoleRefused: "no",
	}}
	out := Description{Beat: Report{Kind: BeatReport, Positions: []Position{{}}}, Registration: Register(engine.Spec{ID: "a", Advertise: "http://a.invalid"}, sent)}
	data, err := out.Registration.Pack()
	if err != nil {
		t.Fatal(err)
	}
	var in Description
	if err := in.Decode(Describe(&out.Beat, data)[0]); err != nil || !reflect.DeepEqual(in.Registration.Described(), sent) {
		t.Errorf("got %+v, %v", in.Registration.Described(), err)
	}

	released := Registration{Engine: engine.SGLang, Version: "1.0.1"}
	if got := released.Described().Info.Rules; got != (prompt.Rules{Server: prompt.SGLang, Release: "1.0.1"}) {
		t.Errorf("a released agent's engine has the rules %+v", got)
	}
}

func TestAWorkerWithNoKnownRoleHasNoPairing(t *testing.T) {
	plain := Register(engine.Spec{}, monitor.Description{})
	if text, err := plain.Pack(); err != nil || strings.Contains(string(text), "role") {
		t.Errorf("got %s, %v", text, err)
	}
	later := Registration{Pairing: Pairing{Role: "encode", AtOnce: true}}
	if got := later.Described().Info.Pairing; got != (gauge.Pairing{}) {
		t.Errorf("got %+v", got)
	}
}

// A released router reads the tier from an event's first byte, and refuses a message with any but its three.
func TestStatesPassForUnknownBlocksOfTheDevice(t *testing.T) {
	for op, kind := range map[Op]kv.EventKind{Copy: kv.Stored, Remove: kv.Removed} {
		data := (&Event{Op: op, Tier: kv.State, First: 7, Last: 6}).Append(nil)
		if first, _ := binary.Uvarint(data[1:]); data[0] != byte(op)<<2 || first < 1<<55 {
			t.Errorf("the event is % x", data)
		}
		var d Decoder
		want := []kv.Event{{Kind: kind, Tier: kv.State, Blocks: []kv.EngineHash{7, 6}}}
		if err := d.Decode(data); err != nil || !reflect.DeepEqual(d.Events, want) {
			t.Errorf("got %+v, %v", d.Events, err)
		}
	}
}

func FuzzDescription(f *testing.F) {
	beat := &Report{Kind: BeatReport, Positions: []Position{{}}}
	for _, template := range []string{"", strings.Repeat("a", MaxPart)} {
		packed, _ := (&Registration{ID: "a", URL: "a.invalid", Ranks: 1, BlockSize: 1, Template: template, Models: []Model{{ID: "m", Entry: []byte("{}")}}}).Pack()
		f.Add(Describe(beat, packed)[0])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var d, again Description
		if d.Decode(data) != nil {
			return
		}
		if packed, err := d.Registration.Pack(); err == nil && len(packed) <= MaxPart {
			if err := again.Decode(Describe(&d.Beat, packed)[0]); err != nil || again.Registration.ID != d.Registration.ID {
				t.Errorf("%q came back as %q, %v", d.Registration.ID, again.Registration.ID, err)
			}
		}
	})
}

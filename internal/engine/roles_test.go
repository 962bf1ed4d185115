package engine

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

func TestWhatDecidesARole(t *testing.T) {
	models := func(owner string) routes {
		return routes{"/v1/models": `{"data":[{"id":"m","root":"/weights/m","owned_by":"` + owner + `"}]}`, "/version": `{"version":"0.32.0+cpu"}`}
	}
	sglang := func(fields string) routes {
		return models("sglang").with(routes{"/server_info": `{"version":"1.0.1","model_path":"/mnt/Qwen3/","page_size":16,` +
			`"disaggregation_transfer_backend":"mooncake","disaggregation_bootstrap_port":8998,` + fields + `}`})
	}
	const (
		reasons = "vllm:num_requests_waiting_by_reason{reason=\"capacity\"} 0.0\n"
		nixl    = "vllm:nixl_num_failed_transfers_total 0.0\n"
	)
	inTurn := gauge.Build{Engine: "vllm", Release: "0.32.0+cpu", Model: "/weights/m"}
	atOnce := gauge.Build{AtOnce: true, Engine: "sglang", Release: "1.0.1", Model: "qwen3", Transfer: "mooncake with --page-size 16"}
	for name, c := range map[string]struct {
		given   string
		engine  routes
		role    gauge.Role
		build   gauge.Build
		port    int
		refused string
	}{
		"vLLM with NIXL":            {"both", models("vllm").with(routes{"/metrics": reasons + nixl}), gauge.Both, inTurn, 0, ""},
		"vLLM with no role":         {engine: models("vllm").with(routes{"/metrics": reasons + nixl})},
		"vLLM with no metrics":      {"decode", models("vllm"), gauge.Decode, inTurn, 0, ""},
		"vLLM with older metrics":   {"decode", models("vllm").with(routes{"/metrics": "vllm:num_requests_running 0.0\n"}), gauge.Decode, inTurn, 0, ""},
		"vLLM with no NIXL":         {given: "prefill", engine: models("vllm").with(routes{"/metrics": reasons}), refused: "no NixlConnector"},
		"vLLM's Rust front end":     {"prefill", models(rustOwner).with(routes{"/metrics": reasons}), gauge.Prefill, gauge.Build{Engine: "vllm", Release: "0.32.0+cpu"}, 0, ""},
		"llama.cpp":                 {given: "decode", engine: models("llamacpp"), refused: "only vLLM and SGLang"},
		"SGLang's prefiller":        {"", sglang(`"disaggregation_mode":"prefill"`), gauge.Prefill, atOnce, 8998, ""},
		"SGLang that agrees":        {"decode", sglang(`"disaggregation_mode":"decode"`), gauge.Decode, atOnce, 0, ""},
		"SGLang that disagrees":     {"prefill", sglang(`"disaggregation_mode":"decode"`), gauge.Decode, atOnce, 0, "--disaggregation-mode decode"},
		"SGLang that has switched":  {"", sglang(`"disaggregation_mode":"decode","internal_states":[{"disaggregation_mode":"prefill"}]`), gauge.Prefill, atOnce, 8998, ""},
		"SGLang with no mode":       {given: "prefill", engine: sglang(`"disaggregation_mode":"null"`), refused: "without --disaggregation-mode"},
		"SGLang that does not say":  {"decode", models("sglang"), gauge.Decode, gauge.Build{AtOnce: true, Engine: "sglang"}, 0, ""},
		"SGLang that is given both": {given: "both", engine: models("sglang"), refused: "one role at a time"},
	} {
		spec := "127.0.0.1:1,events=off"
		if c.given != "" {
			spec += ",role=" + c.given
		}
		info := must(clientOf(t, spec, c.engine).Probe(t.Context()))
		if want := (gauge.Pairing{Role: c.role, Build: c.build}); info.Pairing != want || info.BootstrapPort != c.port {
			t.Errorf("%s: got %+v and port %d, want %+v and %d", name, info.Pairing, info.BootstrapPort, want, c.port)
		}
		if !strings.Contains(info.RoleRefused, c.refused) || strings.Join(info.Warnings, "") != info.RoleRefused || c.refused == "" && info.RoleRefused != "" {
			t.Errorf("%s: the refusal is %q and the warnings %q", name, info.RoleRefused, info.Warnings)
		}
	}
}

func TestSGLangsLoadsTellItsRole(t *testing.T) {
	client := clientOf(t, "127.0.0.1:1", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		pages := routes{"/v1/models": `{"data":[{"id":"m","owned_by":"sglang"}]}`, "/server_info": `{"disaggregation_mode":"prefill"}`, "/v1/loads": `{"loads":[{}]}`}
		if r.URL.Query().Get("include") == "core,disagg" {
			pages["/v1/loads"] = `{"loads":[{"disaggregation":{"mode":"decode"}}]}`
		}
		pages.ServeHTTP(w, r)
	}))
	if loads := must(client.Loads(t.Context())); len(loads) != 1 || loads[0].Role != gauge.Decode {
		t.Errorf("got %+v", loads)
	}
}

func TestASpecsRole(t *testing.T) {
	const text = "http://127.0.0.1:8000,role=prefill,advertise=http://[2001:db8::1]:8000"
	if spec := must(ParseSpec(text)); spec.Role != gauge.Prefill || spec.String() != text || spec.AdvertisedHost() != "2001:db8::1" {
		t.Errorf("got %v, on %s", spec, spec.AdvertisedHost())
	}
	if _, err := ParseSpec("a:1,role=kv_producer"); err == nil || !strings.Contains(err.Error(), "prefill, decode or both") {
		t.Errorf("the error is %v", err)
	}
}

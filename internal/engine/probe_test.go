package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/zmtp"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// routes maps paths to replies. A reply that is a number is that status.
type routes map[string]string

func (r routes) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	reply, ok := r[request.URL.Path]
	if status, err := strconv.Atoi(reply); err == nil {
		w.WriteHeader(status)
	} else if !ok {
		http.NotFound(w, request)
	} else {
		_, _ = io.WriteString(w, reply)
	}
}

func (r routes) with(changes routes) routes {
	r = maps.Clone(r)
	maps.Copy(r, changes)
	return r
}

// remote is an address reserved for documentation, so never one of this machine.
const remote = "203.0.113.5"

// clientOf returns a client whose every request reaches handler, whatever host the spec names.
func clientOf(t *testing.T, spec string, handler http.Handler) *Client {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	transport := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
	}}
	t.Cleanup(transport.CloseIdleConnections)
	return NewClient(must(ParseSpec(spec)), &http.Client{Transport: transport})
}

const vllmPage = `# HELP vllm:num_requests_running Number of requests in model execution batches.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="chat"} 3.0
vllm:num_requests_waiting{engine="0",model_name="chat"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="chat",reason="capacity"} 7.0
vllm:kv_cache_usage_perc{engine="0",model_name="chat"} 0.25
process_start_time_seconds 1.7981982e+09
vllm:cache_config_info{_block_size_resolved="True",block_size="128",effective_attention_block_size="None",enable_prefix_caching="True",engine="0",kv_cache_size_tokens="8576",mamba_block_size="None",num_gpu_blocks="67"} 1.0
`

func vllmSources(events, replay string) string {
	return fmt.Sprintf(`{"0":{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":%q,"replay_endpoint":%q,"topic":"kv"}}`, events, replay)
}

var (
	started = time.UnixMilli(1798198200_000)
	vllm    = routes{
		"/v1/models": `{"object":"list","data":[{"id":"chat","owned_by":"vllm","root":"org/model","parent":null,"max_model_len":4096},
			{"id":"sql","owned_by":"vllm","root":"/adapters/sql","parent":"chat","max_model_len":null}]}`,
		"/version":          `{"version":"0.32.0"}`,
		"/metrics":          vllmPage,
		"/kv_event_sources": vllmSources("tcp://*:5557", "tcp://*:5657"),
	}
	vllmModels = []Model{{ID: "chat", Root: "org/model", MaxContext: 4096}, {ID: "sql", Root: "/adapters/sql", Parent: "chat", MaxContext: 4096}}
	rust       = routes{
		"/v1/models": `{"data":[{"id":"org/model","owned_by":"vllm-frontend-rs"},{"id":"chat","owned_by":"vllm-frontend-rs"}]}`,
		"/version":   `{"version":"0.36.0"}`,
		"/metrics": `vllm:num_requests_running{model_name="m",engine="5"} 1
vllm:num_requests_running{model_name="m",engine="4"} 2
vllm:cache_config_info{block_size="16",engine="4"} 1`,
		"/kv_event_sources": `{"4":{"endpoint":"tcp://*:5561","replay_endpoint":"tcp://*:5661"},"5":{"endpoint":"tcp://*:5562","replay_endpoint":"tcp://*:5662"}}`,
	}
	sglang = routes{
		"/v1/models": `{"data":[{"id":"m","owned_by":"sglang","root":"m","max_model_len":32768}]}`,
		"/server_info": `{"version":"1.0.1","tokenizer_path":"org/tok","page_size":1,"dp_size":2,"max_total_num_tokens":1000,
			"speculative_algorithm":"EAGLE3","internal_states":[{"effective_max_running_requests_per_dp":48}],
			"kv_events_config":"{\"publisher\":\"zmq\",\"replay_endpoint\":\"tcp://0.0.0.0:5657\"}",
			"kv_events":{"endpoint_host":"*","endpoint_port_base":5557,"replay_endpoint_port_base":5657,"block_size":64,"dp_size":2}}`,
		"/v1/loads": `{"process_start_time":1798198200.0,"loads":[{"dp_rank":1,"num_running_reqs":4,"num_waiting_reqs":1,"num_used_tokens":500,"max_total_num_tokens":1000},{"dp_rank":0}]}`,
	}
	llama = routes{
		"/v1/models": `{"data":[{"id":"smol.gguf","aliases":["smol"],"owned_by":"llamacpp","meta":{"n_ctx":512,"n_ctx_train":8192}}]}`,
		"/props":     `{"total_slots":2,"build_info":"b9222","default_generation_settings":{"n_ctx":512}}`,
		"/metrics":   "llamacpp:requests_processing 2\nllamacpp:requests_deferred 5\n",
		"/slots":     `[{"id":0,"is_processing":true},{"id":1,"is_processing":false}]`,
	}
	llamaInfo = Info{Kind: LlamaCpp, Version: "b9222", Ranks: 1, Slots: 2, CapacityTokens: 1024, Models: []Model{{ID: "smol.gguf", Aliases: []string{"smol"}, MaxContext: 512}}}
	generic   = routes{"/v1/models": `{"data":[{"id":"m"},{"no":"id"}]}`}
)

func at(port int) zmtp.Endpoint { return zmtp.Endpoint{Host: remote, Port: port} }

func TestProbe(t *testing.T) {
	const noEvents = "the engine names no event socket, so its cache is predicted: start it with --kv-events-config, or give the socket as events="
	for name, c := range map[string]struct {
		overrides string
		engine    routes
		want      Info
		loads     []gauge.Load
	}{
		"vLLM": {
			engine: vllm,
			want: Info{
				Kind: VLLM, Version: "0.32.0", Started: started, Models: vllmModels, Tokenizer: "org/model", BlockSize: 128, CapacityTokens: 8576, Ranks: 1,
				Sources: []EventSource{{Ranks: 1, Events: at(5557), Replay: at(5657), BlockSize: 128}},
			},
			loads: []gauge.Load{{Running: 3, Waiting: 2, KVUsage: 0.25, Started: started}},
		},
		"old vLLM with two ranks of a larger group": {
			overrides: ",events=5557,replay=5657",
			engine: vllm.with(routes{"/kv_event_sources": "404", "/metrics": `vllm:num_requests_running{model_name="a\",engine=\"9}",engine="5"} 1
vllm:num_requests_running{engine="4"} 2 1700000000
vllm:gpu_cache_usage_perc{engine="5"} 0.5
vllm:gpu_cache_usage_perc{engine="4"} NaN
vllm:cache_config_info{block_size="16",num_gpu_blocks="200"} 1.0`}),
			want: Info{
				Kind: VLLM, Version: "0.32.0", Models: vllmModels, Tokenizer: "org/model", BlockSize: 16, CapacityTokens: 1600, Ranks: 2,
				Sources: []EventSource{
					{Ranks: 2, FirstRank: 4, Events: at(5557), Replay: at(5657), BlockSize: 16},
					{Rank: 1, Ranks: 2, FirstRank: 4, Events: at(5558), Replay: at(5658), BlockSize: 16},
				},
			},
			loads: []gauge.Load{{Running: 2, KVUsage: -1}, {Rank: 1, Running: 1, KVUsage: 0.5}},
		},
		"the Rust front end with two ranks of a larger group": {
			engine: rust,
			want: Info{
				Kind: VLLM, Version: "0.36.0", Models: []Model{{ID: "org/model", Root: "org/model"}, {ID: "chat", Root: "org/model"}},
				Tokenizer: "org/model", BlockSize: 16, Ranks: 2, HeaderRank: 4,
				Sources: []EventSource{
					{Ranks: 2, FirstRank: 4, Events: at(5561), Replay: at(5661), BlockSize: 16},
					{Rank: 1, Ranks: 2, FirstRank: 4, Events: at(5562), Replay: at(5662), BlockSize: 16},
				},
			},
			loads: []gauge.Load{{Running: 2, KVUsage: -1}, {Rank: 1, Running: 1, KVUsage: -1}},
		},
		"vLLM with no metrics or events": {
			overrides: ",block-size=32,cache-tokens=1k",
			engine:    vllm.with(routes{"/kv_event_sources": "{}", "/metrics": "404"}),
			want:      Info{Kind: VLLM, Version: "0.32.0", Models: vllmModels, Tokenizer: "org/model", BlockSize: 32, CapacityTokens: 1000, Ranks: 1, Feed: FeedHealth{Off: true}, Warnings: []string{noEvents}},
		},
		"hybrid vLLM with no prefix cache": {
			engine: vllm.with(routes{"/kv_event_sources": "{}", "/metrics": `vllm:cache_config_info{block_size="16",effective_attention_block_size="528",enable_prefix_caching="False"} 1`}),
			want: Info{
				Kind: VLLM, Version: "0.32.0", Models: vllmModels, Tokenizer: "org/model", BlockSize: 528, Ranks: 1, NoPrefixCache: true,
				Warnings: []string{"the engine's prefix cache is switched off, so no request can reuse another's work"},
			},
		},
		"SGLang": {
			engine: sglang,
			want: Info{
				Kind: SGLang, Version: "1.0.1", Started: started, Models: []Model{{ID: "m", Root: "m", MaxContext: 32768}}, Tokenizer: "org/tok",
				BlockSize: 64, CapacityTokens: 1000, Ranks: 2, Slots: 48, Eagle: true,
				Sources: []EventSource{
					{Ranks: 2, Events: at(5557), Replay: at(5657), BlockSize: 64, Eagle: true},
					{Rank: 1, Ranks: 2, Events: at(5558), Replay: at(5658), BlockSize: 64, Eagle: true},
				},
			},
			loads: []gauge.Load{{KVUsage: -1, Started: started}, {Rank: 1, Running: 4, Waiting: 1, KVUsage: 0.5, Started: started}},
		},
		"old SGLang": {
			overrides: ",replay=off",
			engine: routes{
				"/v1/models":       sglang["/v1/models"],
				"/get_server_info": `{"model_path":"org/m","page_size":16,"kv_events_config":"{\"publisher\":\"zmq\",\"endpoint\":\"tcp://203.0.113.5:6000\",\"bind\":true}"}`,
				"/metrics":         "sglang:num_running_reqs{tp_rank=\"0\"} 6\nsglang:num_running_reqs{tp_rank=\"1\"} 6\nsglang:num_queue_reqs{tp_rank=\"0\"} 1\nsglang:token_usage{tp_rank=\"0\"} 0.1\n",
			},
			want: Info{
				Kind: SGLang, Models: []Model{{ID: "m", Root: "m", MaxContext: 32768}}, Tokenizer: "org/m", BlockSize: 16, Feed: FeedHealth{NoReplay: true}, Ranks: 1,
				Sources: []EventSource{{Ranks: 1, Events: at(6000), BlockSize: 16}},
			},
			loads: []gauge.Load{{Running: 6, Waiting: 1, KVUsage: 0.1}},
		},
		"llama.cpp": {engine: llama, want: llamaInfo, loads: []gauge.Load{{Running: 2, Waiting: 5, KVUsage: -1}}},
		"llama.cpp's default slots": {
			engine: llama.with(routes{"/props": `{"total_slots":4,"is_sleeping":false,"default_generation_settings":{"n_ctx":2048}}`}),
			want: Info{
				Kind: LlamaCpp, Ranks: 1, Slots: 4, CapacityTokens: 2048, RecallTokens: 8192, Naps: true,
				Models: []Model{{ID: "smol.gguf", Aliases: []string{"smol"}, MaxContext: 2048}},
			},
			loads: []gauge.Load{{Running: 2, Waiting: 5, KVUsage: -1}},
		},
		"llama.cpp with no metrics": {engine: llama.with(routes{"/metrics": "501"}), want: llamaInfo, loads: []gauge.Load{{Running: 1, KVUsage: -1}}},
		"Ollama": {
			engine: routes{"/v1/models": `{"data":[{"id":"qwen3:latest","owned_by":"library"}]}`, "/api/version": `{"version":"0.40.4"}`},
			want:   Info{Kind: Ollama, Version: "0.40.4", Ranks: 1, Models: []Model{{ID: "qwen3:latest", Aliases: []string{"qwen3"}}}},
		},
		"anything else": {engine: generic.with(routes{"/api/version": "500"}), want: Info{Kind: Generic, Ranks: 1, Models: []Model{{ID: "m"}}}},
	} {
		t.Run(name, func(t *testing.T) {
			client := clientOf(t, remote+":8000"+c.overrides, c.engine)
			if loads, err := client.Loads(t.Context()); err != nil || !slices.Equal(loads, c.loads) {
				t.Errorf("the loads are %+v, %v", loads, err)
			}
			got := must(client.Probe(t.Context()))
			got.Rules = prompt.Rules{} // See TestProbeFindsHowPromptsAreMade.
			for i, model := range got.Models {
				if !strings.HasPrefix(string(model.JSON), `{"id":"`+model.ID) {
					t.Errorf("the entry of %s is %s", model.ID, model.JSON)
				}
				got.Models[i].JSON = nil
			}
			if !reflect.DeepEqual(got, c.want) {
				t.Errorf("\n got %+v\nwant %+v", got, c.want)
			}
		})
	}
}

func TestProbeFindsHowPromptsAreMade(t *testing.T) {
	for name, c := range map[string]struct {
		engine   routes
		rules    prompt.Rules
		template string
	}{
		"vLLM":                 {vllm, prompt.Rules{Server: prompt.VLLM, Release: "0.32.0"}, ""},
		"vLLM's template":      {vllm.with(routes{"/tokenizer_info": `{"chat_template":"{{ messages }}"}`}), prompt.Rules{Release: "0.32.0"}, "{{ messages }}"},
		"Rust, by its owner":   {rust, prompt.Rules{Server: prompt.VLLMRust, Release: "0.36.0"}, ""},
		"Rust, by its version": {vllm.with(routes{"/version": `{"version":"0.37.0","rust_frontend_version":"0.1.0"}`}), prompt.Rules{Server: prompt.VLLMRust, Release: "0.37.0"}, ""},
		"SGLang":               {sglang, prompt.Rules{Server: prompt.SGLang, Release: "1.0.1"}, ""},
		"SGLang's options": {
			sglang.with(routes{"/server_info": `{"version":"1.0.1","chat_template":"{{ y }}","tool_call_parser":"a","reasoning_parser":"b","default_chat_template_kwargs":{"enable_thinking":false}}`}),
			prompt.Rules{Server: prompt.SGLang, Release: "1.0.1", Defaults: `{"enable_thinking":false}`, ToolParser: "a", ReasoningParser: "b"}, "{{ y }}",
		},
		"llama.cpp":       {llama.with(routes{"/props": `{"build_info":"b9222","chat_template":"{{ x }}"}`}), prompt.Rules{Server: prompt.LlamaCpp, Release: "b9222"}, "{{ x }}"},
		"a huge template": {llama.with(routes{"/props": `{"chat_template":"` + strings.Repeat("{", maxSetting+1) + `"}`}), prompt.Rules{Server: prompt.LlamaCpp}, ""},
		"Ollama":          {generic.with(routes{"/api/version": `{"version":"0.12.0"}`}), prompt.Rules{}, ""},
	} {
		if info := must(clientOf(t, remote, c.engine).Probe(t.Context())); info.Rules != c.rules || info.Template != c.template {
			t.Errorf("%s: got %+v and %.40q", name, info.Rules, info.Template)
		}
	}
}

func TestEventSockets(t *testing.T) {
	const local = "127.0.0.1"
	modes := map[zmtp.Mode]string{zmtp.Connect: "connect", zmtp.Bind: "bind", zmtp.BindOrConnect: "either"}
	for _, c := range []struct{ worker, overrides, events, replay, want, warning string }{
		{local, "", "tcp://*:5557", "tcp://*:5558", "connect tcp://127.0.0.1:5557 tcp://127.0.0.1:5558", ""},
		{"[::1]", "", "tcp://[::]:5557", "tcp://0.0.0.0:5558", "connect tcp://[::1]:5557 tcp://[::1]:5558", ""},
		{local, "", "tcp://127.0.0.1:5557", "tcp://127.0.0.1:5558", "bind tcp://127.0.0.1:5557 tcp://127.0.0.1:5558", ""},
		{local, "", "tcp://127.0.0.1:40000", "tcp://*:5558", "either tcp://127.0.0.1:40000 tcp://127.0.0.1:5558", ""},
		{local, "", "tcp://0.0.0.0:5557", "tcp://*:5558", "either tcp://127.0.0.1:5557 tcp://127.0.0.1:5558", ""},
		{local, "", "ipc:///run/kv", "ipc:///run/replay", "connect ipc:///run/kv ipc:///run/replay", ""},
		{local, "", "tcp://*:5557", "", "connect tcp://127.0.0.1:5557 ", "add a replay_endpoint"},
		{local, "", "inproc://kv", "", "", `the socket is "inproc://kv"`},
		{local, "", "tcp://203.0.113.9:5557", "", "", "not an address of this machine"},
		{remote, "", "tcp://203.0.113.5:40000", "tcp://203.0.113.5:40001", "connect tcp://203.0.113.5:40000 tcp://203.0.113.5:40001", ""},
		{remote, "", "tcp://127.0.0.1:5557", "", "", "on its own machine: set its endpoint to tcp://*:5557"},
		{remote, "", "ipc:///run/kv", "", "", "only the engine's own machine"},
		{remote, "", "tcp://*:5557", "tcp://127.0.0.1:5558", "connect tcp://203.0.113.5:5557 ", "only the engine's own machine"},
		{remote, ",events=off", "tcp://*:5557", "", "", ""},
		{remote, ",events=6000", "tcp://*:5557", "tcp://*:5558", "connect tcp://203.0.113.5:6000 tcp://203.0.113.5:5558", ""},
		{remote, ",events=bind:6000,replay=6001", "tcp://203.0.113.9:5557", "", "bind tcp://*:6000 tcp://203.0.113.5:6001", ""},
		{local, ",events=127.0.0.1:5557,replay=off", "tcp://127.0.0.1:5557", "tcp://*:5558", "bind tcp://127.0.0.1:5557 ", ""},
	} {
		engine := vllm.with(routes{"/kv_event_sources": vllmSources(c.events, c.replay)})
		info := must(clientOf(t, c.worker+":8000"+c.overrides, engine).Probe(t.Context()))
		got, warning := "", strings.Join(info.Warnings, "\n")
		for _, source := range info.Sources {
			got += fmt.Sprint(modes[source.Mode], " ", source.Events, " ", source.Replay)
		}
		if got != c.want || !strings.Contains(warning, c.warning) || (warning == "") != (c.warning == "") {
			t.Errorf("%+v: got %q, warning %q", c, got, warning)
		}
	}
}

func TestRanksWithNoSocketAreFlagged(t *testing.T) {
	engine := vllm.with(routes{"/kv_event_sources": strings.Replace(vllm["/kv_event_sources"], "}}", `},"3":{"enable_kv_cache_events":false}}`, 1)})
	info := must(clientOf(t, remote, engine).Probe(t.Context()))
	if info.Ranks != 4 || len(info.Sources) != 1 || len(info.Warnings) != 3 || !strings.Contains(info.Warnings[2], "rank 3") {
		t.Errorf("got %+v", info)
	}
}

func TestProbeFailures(t *testing.T) {
	for want, engine := range map[string]routes{
		"/v1/models: 404":    {},
		"/v1/models: 503":    {"/v1/models": "503"},
		"api-key=":           {"/v1/models": "401"},
		"not JSON":           {"/v1/models": "<html>"},
		"no model is listed": {"/v1/models": `{"data":null}`},
		"over 32 MiB":        {"/v1/models": strings.Repeat(" ", maxReply+1)},
	} {
		if _, err := clientOf(t, "u:hunter2@"+remote, engine).Probe(t.Context()); !strings.Contains(fmt.Sprint(err), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestHealth(t *testing.T) {
	for name, c := range map[string]struct {
		engine  routes
		healthy bool
	}{
		"up":                  {routes{"/health": ""}, true},
		"loading":             {generic.with(routes{"/health": "503"}), false},
		"no /health":          {generic, true},
		"no /health and down": {routes{"/v1/models": "502"}, false},
	} {
		client := clientOf(t, remote, c.engine)
		for range 2 {
			if err := client.Health(t.Context()); (err == nil) != c.healthy {
				t.Errorf("%s: got %v", name, err)
			}
		}
	}
}

func TestStalledReplyEndsWithTheContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	client := clientOf(t, remote, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		cancel()
		<-r.Context().Done()
	}))
	if _, err := client.Models(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestPost(t *testing.T) {
	client := clientOf(t, remote+"/team/v1,api-key=k", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprintf(w, "%s %s %s %s", r.URL.Path, r.Header.Get("Authorization"), r.Header.Get("Content-Type"), must(io.ReadAll(r.Body)))
	}))
	status, reply, err := client.Post(t.Context(), "/tokenize", []byte("{}"))
	if status != http.StatusBadRequest || string(reply) != "/team/tokenize Bearer k application/json {}" || err != nil {
		t.Errorf("got %d, %q, %v", status, reply, err)
	}
}

func TestLoadsPreferTheShortPage(t *testing.T) {
	for short, running := range map[string]int{`vllm:num_requests_running{engine="0"} 9`: 9, "": 3} {
		loads := must(clientOf(t, remote, vllm.with(routes{"/metrics/": short})).Loads(t.Context()))
		if loads[0].Running != running {
			t.Errorf("with the short page %q the loads are %+v", short, loads)
		}
	}
}

func TestLlamaCppRestartShows(t *testing.T) {
	stamps := make(chan string, 3)
	client := clientOf(t, remote, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/metrics" {
			w.Header().Set("Process-Start-Time-Unix", <-stamps)
		}
		llama.ServeHTTP(w, r)
	}))
	stamps <- "900000000000"
	stamps <- "900000000000"
	stamps <- "900007000000"
	first := must(client.Probe(t.Context())).Started
	if same, later := must(client.Loads(t.Context()))[0].Started, must(client.Loads(t.Context()))[0].Started; first.IsZero() || !same.Equal(first) || later.Equal(first) {
		t.Errorf("the starts are %v, %v and %v", first, same, later)
	}
}

func FuzzMetrics(f *testing.F) {
	f.Add([]byte(vllmPage))
	f.Add([]byte(sleepMetric + `{sleep_state="awake"} 0` + "\nvllm:num_requests_running 1\nvllm:generation_tokens_total 1e300"))
	f.Add([]byte(`vllm:num_requests_running{engine="-1",a="\` + "\nvllm:kv_cache_usage_perc{} 1e300\nvllm:num_requests_waiting}"))
	f.Fuzz(func(t *testing.T, page []byte) {
		if readSleepMetric(page) && !strings.Contains(string(page), sleepMetric) {
			t.Fatal("a page that says nothing of sleep shows one")
		}
		var info Info
		if readVLLMCache(page, &info); info.BlockSize < 0 || info.CapacityTokens < 0 {
			t.Fatalf("got %+v", info)
		}
		for _, load := range vllmLoads.read(page, time.Time{}) {
			if min(load.Running, load.Waiting) < 0 || load.Rank >= gauge.MaxRanks || load.KVUsage != -1 && load.KVUsage != share(load.KVUsage) {
				t.Fatalf("got %+v", load)
			}
		}
	})
}

// BenchmarkLoads reads a page the size of vLLM's, which is mostly histograms.
func BenchmarkLoads(b *testing.B) {
	bucket := `vllm:request_generation_tokens_bucket{engine="0",le="5000.0",model_name="org/model"} 12.0` + "\n"
	page := []byte(vllmPage + strings.Repeat(bucket, 700))
	b.SetBytes(int64(len(page)))
	for b.Loop() {
		vllmLoads.read(page, startTime(page))
	}
}

package control

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/store/storetest"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

type rig struct {
	*storetest.Server
	t          *testing.T
	controller *Controller
	handler    http.Handler
}

func start(t *testing.T, withDisk bool) rig {
	s := storetest.Start(t, withDisk)
	c := &Controller{Store: s.Store}
	return rig{s, t, c, c.Handler()}
}

// want checks the status of a request such as "POST /path body", and that the reply holds a text.
func (r rig) want(request string, status int, text string) {
	r.t.Helper()
	parts := append(strings.SplitN(request, " ", 3), "")
	reply := httptest.NewRecorder()
	r.handler.ServeHTTP(reply, httptest.NewRequest(parts[0], parts[1], strings.NewReader(parts[2])))
	if reply.Code != status || !strings.Contains(reply.Body.String(), text) {
		r.t.Errorf("%.100s: got %d %.400s, want %d and %s", request, reply.Code, reply.Body, status, text)
	}
}

func TestHostAndDiskPools(t *testing.T) {
	r := start(t, true)
	e := r.Connect(wire.Engine{})
	e.Put(1, 2, 3, 4)
	e.Put(9)
	hashes := kv.AppendSequence(nil, []kv.LocalHash{1, 2, 3, 4})
	release := e.Pin(1, 2)
	r.want("GET /pools/host", 200, `"active_blocks":2,"inactive_blocks":3,"empty_blocks":251`)
	r.want("GET /pools/G3", 200, `"tier":"disk","active_blocks":2,"inactive_blocks":3`)
	r.want("GET /metrics", 200, `stoker_store_hit_blocks_total{tier="host"} 2`)
	r.want("POST /pools/host/reset", 409, "the host pool has 2 active blocks")
	r.want("POST /pools/reset", 409, "host pool")
	r.want(fmt.Sprintf(`POST /pools/g2/reset {"sequence_hashes":[%d,"%d",18446744073709551615,%[1]d]}`, hashes[3], hashes[1]), 200,
		fmt.Sprintf(`{"reset_blocks":["%d"],"not_found":["18446744073709551615"],"not_reset":["%d"]}`, hashes[3], hashes[1]))
	r.want(`POST /pools/host/reset {"sequence_hashes":[]}`, 200, `{"reset_blocks":[],"not_found":[],"not_reset":[]}`)
	r.want("GET /pools/host", 200, `"inactive_blocks":2`)

	release()
	r.want("POST /pools/host/reset", 200, `{"reset":["host"]}`)
	r.want(fmt.Sprintf(`POST /pools/disk/reset {"sequence_hashes":[%d,%d]}`, hashes[1], hashes[3]), 200, `"not_found":[],"not_reset":[]`)
	r.want("GET /pools/disk", 200, `"active_blocks":0,"inactive_blocks":2`)
	r.want("POST /pools/reset", 200, `{"reset":["host","disk"]}`)
	r.want("GET /pools/disk", 200, `"inactive_blocks":0`)
}

func TestAbsentTiersAndBadInput(t *testing.T) {
	r := start(t, false)
	r.Connect(wire.Engine{}).Put(1)
	for _, request := range []string{"GET /pools/disk", "POST /pools/G3/reset", `POST /pools/disk/reset {"sequence_hashes":[1]}`} {
		r.want(request, 404, `{"error":{"message":"disk pool not found"}}`)
	}
	r.want("GET /pools/device", 404, "device pool not found")
	r.want("GET /pools/tape", 404, "no tier")
	r.want("GET /pools/host/reset", 404, "no route")
	for _, body := range []string{
		`{`, `[1]`, `null`, `{"sequence_hash":[1]}`, `{"sequence_hashes":null}`, `{"sequence_hashes":[null]}`, `{"sequence_hashes":[-1]}`, `{"sequence_hashes":[1.5]}`,
		`{"sequence_hashes":["0x1"]}`, `{"sequence_hashes":[18446744073709551616]}`,
	} {
		r.want("POST /pools/host/reset "+body, 400, "sequence_hashes")
	}
	r.want(`POST /pools/reset {"sequence_hashes":[1]}`, 400, "need a tier")
	r.want("POST /pools/host/reset?worker=a", 400, "all engines share")
	r.want("POST /pools/host/reset "+strings.Repeat(" ", maxBody+1), 413, "limit")
	r.want("GET /pools/host", 200, `"inactive_blocks":1`)
	r.want("POST /pools/reset", 200, `{"reset":["host"]}`)
}

// vLLM has its routes and metrics. A reset succeeds, fails, or has no route, by the value of reset.
func vLLM(t *testing.T, reset *atomic.Value) *httptest.Server {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reply := map[string]string{
			"/version":            `{"version":"0.32.0"}`,
			"/v1/models":          `{"data":[{"id":"m","owned_by":"vllm"}]}`,
			"/reset_prefix_cache": reset.Load().(string),
			"/metrics": `vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="200"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:num_requests_running{engine="0"} 1.0
`,
		}[r.URL.Path]
		if reply == "" {
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = io.WriteString(w, reply)
	}))
	t.Cleanup(server.Close)
	return server
}

func TestDeviceOfVLLM(t *testing.T) {
	r := start(t, false)
	var reset atomic.Value
	reset.Store(`{"success":false}`)
	engine := vLLM(t, &reset)
	r.Connect(wire.Engine{Worker: "a", URL: engine.URL}).Put(1)
	r.Connect(wire.Engine{Worker: "a", URL: engine.URL, Rank: 1})
	r.want("GET /pools/device", 200, `"active_blocks":50,"inactive_blocks":null,"empty_blocks":null,"not_done"`)
	r.want(`POST /pools/device/reset {"sequence_hashes":[5]}`, 200, `"not_reset":["5"],"not_done"`)
	r.want("POST /pools/reset", 409, "device pool of a")
	r.want("GET /pools/host", 200, `"inactive_blocks":1`)

	reset.Store("")
	r.want("POST /pools/device/reset", 501, "VLLM_SERVER_DEV_MODE")
	r.want("POST /pools/reset", 200, `{"reset":["host"],"not_done":["not done: engine a`)
	reset.Store(`{"success":true}`)
	r.want("POST /pools/reset", 200, `{"reset":["device of a","host"]}`)

	other := vLLM(t, &reset)
	r.Connect(wire.Engine{Worker: "b", URL: other.URL})
	other.Close()
	r.want("GET /pools/device", 400, "several engines")
	r.want("GET /pools/device?worker=a", 200, `"worker":"a"`)
	r.want("GET /pools/device?worker=b", 502, "engine b")
	r.want("GET /pools/device?worker=c", 404, "device pool not found")
	r.want("GET /pools", 200, `"not_done":"engine b`)
}

func TestOverTheBus(t *testing.T) {
	r, server := start(t, false), bustest.Start(t)
	r.Connect(wire.Engine{}).Put(1, 2)
	b := server.Join()
	if err := errors.Join(r.controller.Serve(t.Context(), b, "node.1"), b.Conn().Flush()); err != nil {
		t.Fatal(err)
	}
	client := server.Join()
	var blocks BlocksReset
	err := Ask(t.Context(), client, "node.1", Request{Operation: OpReset, Tier: "host", SequenceHashes: []Hash{}}, &blocks)
	var pool Pool
	if err = errors.Join(err, Ask(t.Context(), client, "node.1", Request{Operation: OpStatus, Tier: "G2"}, &pool)); err != nil || *pool.InactiveBlocks != 2 {
		t.Errorf("after a reset of no blocks: got %+v and %v", pool, err)
	}
	err = Ask(t.Context(), client, "node.1", Request{Operation: OpReset, Tier: "disk"}, &pool)
	if refusal, ok := errors.AsType[*Error](err); !ok || *refusal != (Error{404, "disk pool not found"}) {
		t.Errorf("an absent tier: got %v", err)
	}
	if err := Ask(t.Context(), client, "node.2", Request{}, nil); err == nil || !strings.Contains(err.Error(), "no store named") {
		t.Errorf("an absent store: got %v", err)
	}
	for _, mistyped := range []string{`{"operation":"reset","teir":"disk"}`, `{"operation":"reset","tier":"host","sequence_hashes":null}`} {
		if reply, err := client.Request(t.Context(), subject(client, "node.1"), []byte(mistyped)); !strings.Contains(string(reply), `"code":400`) {
			t.Errorf("%s: got %s and %v", mistyped, reply, err)
		}
	}
}

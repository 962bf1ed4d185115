package control

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"io"
	"math"
	"net/http"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/kv"
)

const engineTimeout = 10 * time.Second

// engines takes no proxy and follows no redirect: they are on this machine.
var engines = &http.Client{
	Timeout:       engineTimeout,
	Transport:     &http.Transport{DisableKeepAlives: true},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// A device is an engine's own cache. An engine that has the controller's routes,
// as the mock has, is asked through them, and any other through vLLM's.
type device struct{ spec engine.Spec }

func (d device) name() string { return "device of " + d.spec.ID }

func (d device) status(ctx context.Context) (Pool, error) {
	var pool Pool
	offered, err := d.ask(ctx, Request{Operation: OpStatus}, &pool)
	if err == nil && !offered {
		pool, err = d.statusFromMetrics(ctx)
	}
	pool.Tier, pool.Worker = kv.Device.String(), d.spec.ID
	return pool, err
}

func (d device) statusFromMetrics(ctx context.Context) (Pool, error) {
	client := engine.NewClient(d.spec, engines)
	info, err := client.Probe(ctx)
	if err != nil {
		return Pool{}, d.failed(err)
	}
	loads, err := client.Loads(ctx)
	if err != nil {
		return Pool{}, d.failed(err)
	}
	if info.BlockSize == 0 || info.CapacityTokens == 0 || len(loads) == 0 || loads[0].KVUsage < 0 {
		return Pool{NotDone: "the engine does not report its cache's size and usage"}, nil
	}
	active := 0
	for _, load := range loads {
		active += int(math.Round(max(load.KVUsage, 0) * float64(info.CapacityTokens/info.BlockSize)))
	}
	return Pool{ActiveBlocks: &active, NotDone: "the engine does not tell inactive blocks from empty ones"}, nil
}

func (d device) reset(ctx context.Context) error {
	if offered, err := d.ask(ctx, Request{Operation: OpReset}, nil); offered || err != nil {
		return err
	}
	reply := struct {
		Success bool `json:"success"`
	}{true} // Older engines send no body.
	switch offered, err := d.call(ctx, http.MethodPost, "/reset_prefix_cache", nil, &reply); {
	case err != nil:
		return err
	case !offered:
		return refuse(http.StatusNotImplemented, "not done: engine %s has no route that resets its cache; vLLM has one with VLLM_SERVER_DEV_MODE=1", d.spec.ID)
	case !reply.Success:
		return refuse(http.StatusConflict, "the device pool of %s has active blocks", d.spec.ID)
	}
	return nil
}

func (d device) resetBlocks(ctx context.Context, hashes []Hash) (result BlocksReset, err error) {
	offered, err := d.ask(ctx, Request{Operation: OpReset, SequenceHashes: hashes}, &result)
	if err == nil && !offered {
		result = BlocksReset{NotReset: hashes, NotDone: "the engine cannot reset single blocks"}
	}
	return result, err
}

func (d device) ask(ctx context.Context, r Request, result any) (offered bool, err error) {
	r.Tier = kv.Device.String()
	method, path, body := r.HTTP()
	return d.call(ctx, method, path, body, result)
}

// call reports whether the engine offers a route, and reads any reply into result unless that is nil.
func (d device) call(ctx context.Context, method, path string, body []byte, result any) (offered bool, err error) {
	request, err := http.NewRequestWithContext(ctx, method, d.spec.URL+path, bytes.NewReader(body))
	if err != nil {
		return false, d.failed(err)
	}
	request.Header.Set("Content-Type", "application/json")
	if authorization := d.spec.Authorization(); authorization != "" {
		request.Header.Set("Authorization", authorization)
	}
	response, err := engines.Do(request)
	if err != nil {
		return false, d.failed(err)
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, 2*maxBody))
	switch status := response.StatusCode; {
	case err != nil:
		return false, d.failed(err)
	case status == http.StatusNotFound || status == http.StatusMethodNotAllowed:
		return false, nil
	case status/100 != 2:
		if status != http.StatusConflict {
			status = http.StatusBadGateway
		}
		return true, refuse(status, "engine %s: %.200s", d.spec.ID, cmp.Or(gjson.GetBytes(reply, "error.message").Str, response.Status))
	case result != nil && len(reply) > 0:
		if err := json.Unmarshal(reply, result); err != nil {
			return true, d.failed(err)
		}
	}
	return true, nil
}

func (d device) failed(err error) error {
	return refuse(http.StatusBadGateway, "engine %s: %v", d.spec.ID, err)
}

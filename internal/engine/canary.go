package engine

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// canaries are tried in turn, since no page says whether a model generates or pools.
var canaries = []struct{ path, fields string }{
	{"/v1/completions", `"prompt":"Hello","max_tokens":1`},
	{"/v1/chat/completions", `"messages":[{"role":"user","content":"Hello"}],"max_tokens":1`},
	{"/v1/embeddings", `"input":"Hello"`},
}

// noPeer has an SGLang prefiller or decoder act out its half of a transfer alone, as for its own health
// check. The engine knows this host as a sign, and never dials it.
const noPeer = `"bootstrap_host":"2.2.2.2","bootstrap_room":0,`

// Canary asks one rank of an engine for one token, to see whether it serves. It waits until ctx ends.
func (c *Client) Canary(ctx context.Context, info *Info, rank uint32) gauge.Canary {
	model := info.BaseModel()
	if model == "" || info.Kind == Ollama { // It might unload a model that is in use, to load this one.
		return gauge.Canary{Verdict: gauge.Unfit}
	}
	name, _ := json.Marshal(model) // A string always has an encoding.
	header := http.Header{}
	if info.Ranks > 1 {
		header.Set(RankHeader, strconv.Itoa(info.HeaderRank+int(rank)))
	}
	alone := ""
	if info.NeedsPair() {
		alone = noPeer
	}
	result := gauge.Canary{Verdict: gauge.Unfit}
	for _, canary := range canaries {
		var reply bytes.Buffer
		status, _, err := c.exchange(ctx, http.MethodPost, canary.path, header, fmt.Appendf(nil, `{"model":%s,%s%s}`, name, alone, canary.fields), &reply)
		problem := fmt.Sprintf("it answers with status %d", status)
		switch network, _ := errors.AsType[net.Error](err); {
		case ctx.Err() != nil || network != nil && network.Timeout():
			return gauge.Canary{Verdict: gauge.Unanswered, Problem: "it does not answer"}
		case err != nil:
			return gauge.Canary{Verdict: gauge.Failed, Problem: "it gives no whole reply"}
		case status == http.StatusTooManyRequests:
			return gauge.Canary{Verdict: gauge.Busy, Problem: problem}
		case status == http.StatusOK && !isErrorBody(reply.Bytes()):
			return gauge.Canary{Verdict: gauge.Passed}
		case status == http.StatusOK:
			problem = "it answers with an error under status 200"
		case info.Kind == Generic && notUnderstood(status):
			continue
		}
		if result.Verdict == gauge.Unfit {
			result = gauge.Canary{Verdict: gauge.Failed, Problem: problem}
		}
	}
	return result
}

// isErrorBody reports whether a reply is anything but a JSON object with no error in it, and no missing or aborted choice.
func isErrorBody(body []byte) bool {
	reply := gjson.ParseBytes(body)
	return !reply.IsObject() || reply.Get("error").Type != gjson.Null || reply.Get("object").Str == "error" ||
		reply.Get("choices").Raw == "[]" || reply.Get("choices.0.finish_reason").Str == "abort"
}

// notUnderstood reports whether a sound server might answer so, because its API is another.
func notUnderstood(status int) bool {
	switch status {
	case http.StatusBadRequest, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusUnprocessableEntity, http.StatusNotImplemented:
		return true
	}
	return false
}

package activity

import (
	"fmt"
	"net/http"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

type wording struct{ name, text string }

var stages = [...]wording{
	dispatch.Reading:    {"reading", "Its body is still arriving."},
	dispatch.Waking:     {"waking", "It is held until its model has a worker."},
	dispatch.Tokenizing: {"tokenizing", "Its prompt is being tokenized."},
	dispatch.Queued:     {"queued", "It waits in the router's queue for a worker with room."},
	dispatch.Sent:       {name: "sent"},
	dispatch.Streaming:  {name: "streaming"},
	dispatch.Recovering: {name: "recovering"},
}

// The text of a fault follows the name of its worker.
var faults = [...]wording{
	dispatch.Broken:      {"broken", "broke off before the reply was whole"},
	dispatch.Unreachable: {"unreachable", "could not be reached"},
	dispatch.Stalled:     {"stalled", "sent nothing for too long"},
	dispatch.Errored:     {"error", "answered with an error"},
	dispatch.Declined:    {"declined", "would not take the request then"},
	dispatch.Refused:     {"refused", "refused the request"},
	dispatch.Lacking:     {"lacking", "did not have the route, model or adapter"},
	dispatch.Aborted:     {"aborted", "aborted the reply, as an engine does when it shuts down"},
	dispatch.Drained:     {"drained", "left the fleet before the reply was whole"},
	dispatch.Reworded:    {"reworded", "did not go on from where the reply had been cut"},
	dispatch.Unpaired:    {"unpaired", "did not get the prompt from its prefiller"},
	dispatch.Abandoned:   {"abandoned", "was silent until the client left"},
	dispatch.Hopeless:    {"stopped", "did not finish the reply, and no other worker could have"},
}

// refusals words the router's own errors, by their codes.
var refusals = map[string]string{
	dispatch.RefusedQueueFull:  "Every worker was busy, and the router's queue was full (--max-queue).",
	dispatch.RefusedOverloaded: "Its model's workers were overloaded, and it would not have been served in time (--slo-ttft).",
	dispatch.RefusedRateLimit:  "Its API key was over its rate limit.",
	dispatch.RefusedRouterFull: "The router was at its own limit of memory or connections (--max-body-memory, --max-connections).",
	dispatch.RefusedNoWorker:   "No worker of its model was ready.",

	"invalid_api_key":         "Its API key was missing or wrong.",
	"header_not_allowed":      "It had a header that its API key may not send.",
	"invalid_json":            "Its body was not valid JSON, or not a request of this API.",
	"invalid_body":            "Its body could not be read.",
	"invalid_priority":        "Its X-Stoker-Priority was not valid.",
	"unknown_class":           "It named a class that the rules do not have.",
	"unsupported_encoding":    "Its body had a Content-Encoding, which the router does not read.",
	"websocket_not_supported": "It asked for a WebSocket, which the router does not offer.",
	"request_timeout":         "Its body did not arrive in time.",
	"request_too_large":       "Its body was over the limit (--max-body).",
	"context_length_exceeded": "Its prompt was longer than every worker's context.",
	"model_required":          "It named no model, and the fleet has several.",
	"model_not_found":         "It named a model that no worker has.",
	"response_not_found":      "It named a stored response that no worker has.",
	"response_elsewhere":      "The worker that holds its stored response does not serve its model.",
	"unknown_worker":          "It was pinned to a worker that does not serve its model.",
	"worker_unavailable":      "It was pinned to a worker that was down or draining.",
	"request_kills_engines":   "Every engine that got this request had died or hung, so it was sent to no other.",
	"shutting_down":           "The router was shutting down.",
	"loop":                    "It had already passed through this router, which is among its own workers.",
	"gateway_misconfigured":   "The gateway's settings do not let the picker follow a request.",
}

// problem says why the client did not get its reply, or is empty.
func (d *decision) problem() string {
	_, _, last := d.ending(d.last())
	switch {
	case d.outcome() == served:
		return ""
	case d.status == statusHungUp && d.attempts == 0:
		return "The client left before a worker was chosen."
	case d.status == statusHungUp:
		return "The client left before the reply was whole."
	case refusals[d.refusal] != "":
		return refusals[d.refusal]
	case last != "":
		return last
	case d.attempts > 0:
		return "The reply broke off on its way to the client."
	}
	return fmt.Sprintf("The router refused it with status %d and the code %s.", d.status, d.refusal)
}

// ending names how an attempt ended, with the status of the engine's error and a sentence if it went wrong.
func (d *decision) ending(t *dispatch.Try) (outcome string, status int, problem string) {
	switch {
	case t.Result == dispatch.Running:
		return "running", 0, ""
	case t.Result == dispatch.Served:
		return "served", 0, ""
	case t.Result == dispatch.Diverted:
		return "diverted", 0, "The gateway sent the request to another endpoint than " + t.Worker + "."
	case t.Result == dispatch.Unserved && d.refusal == "" && d.status >= http.StatusMultipleChoices && d.status != statusHungUp:
		return "rejected", d.status, fmt.Sprintf("%s refused the request (status %d). Only the client has its message, which may quote the prompt.", t.Worker, d.status)
	case t.Result == dispatch.Unserved, t.Fault == dispatch.Hopeless && d.status == statusHungUp:
		return "cancelled", 0, ""
	case t.Status != 0:
		return faults[t.Fault].name, t.Status, fmt.Sprintf("%s %s (status %d).", t.Culprit(), faults[t.Fault].text, t.Status)
	}
	return faults[t.Fault].name, 0, t.Culprit() + " " + faults[t.Fault].text + "."
}

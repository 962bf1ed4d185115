package proxy

import (
	"net/http"

	"github.com/stoker-llm/stoker/internal/fleet/rules"
)

const classHeader = "X-Stoker-Class"

// objectiveHeaders name a request's InferenceObjective for llm-d: the present name, and the older.
var objectiveHeaders = [2]string{"X-Llm-D-Inference-Objective", "X-Gateway-Inference-Objective"}

// classify finds a request's class, and the priority that goes with it. After a failure the class is the key's own.
func (x *exchange) classify() (class string, priority int, f *failure) {
	book, key := x.proxy.Rules, x.caller.key
	if key != nil && key.Class != "" {
		var known bool
		if priority, known = book.Priority(key.Class); known {
			class = key.Class
		} else { // It may have been meant to hold the key back. A finding says so.
			priority = -rules.MaxPriority
		}
	}
	if x.gateway != nil {
		// A gateway may send these whether or not they mean anything here.
		for _, header := range objectiveHeaders {
			name := x.r.Header.Get(header)
			if its, known := book.Priority(name); known && x.caller.mayChoose(name) {
				return name, its, nil
			}
		}
	}
	name := x.r.Header.Get(classHeader)
	if name == "" || key != nil && name == key.Class {
		return class, priority, nil
	}
	if !x.caller.mayChoose(name) {
		return class, priority, fail(http.StatusForbidden, "header_not_allowed", "this API key may not send %s with %.64q", classHeader, name)
	}
	if its, known := book.Priority(name); known {
		return name, its, nil
	}
	return class, priority, fail(http.StatusBadRequest, "unknown_class", "%s is %.64q, which is not a class in the router's rules (--rules)", classHeader, name)
}

package monitor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

func TestChecks(t *testing.T) {
	const timeout = "begin wait wait timeout "
	for script, want := range map[string]gauge.Health{
		"begin wait":                          {Silent: true},
		"life begin wait":                     {Silent: true},
		"begin life wait":                     {},
		"begin life wait wait":                {Silent: true},
		"begin wait life wait":                {},
		"begin wait ok":                       {},
		"begin wait life timeout":             {},
		"begin error":                         {Fault: gauge.Unhealthy, Problem: "error"},
		"begin refused":                       {Fault: gauge.Closed, Problem: "nothing listens on its port (connection refused)"},
		"begin refused begin ok":              {},
		timeout + timeout:                     {Silent: true},
		timeout + timeout + timeout:           {Silent: true, Fault: gauge.Unresponsive, Problem: "3 health checks in a row timed out: no answer came in time"},
		timeout + timeout + "ok " + timeout:   {Silent: true},
		"begin error begin life wait timeout": {Fault: gauge.Unresponsive, Problem: "no answer came in time"},
	} {
		var c Checks
		results := map[string]error{"timeout": context.DeadlineExceeded, "error": errors.New("error"), "refused": fmt.Errorf("dial: %w", syscall.ECONNREFUSED)}
		for step := range strings.FieldsSeq(script) {
			switch step {
			case "begin":
				c.Begin()
			case "wait":
				c.Waited()
			case "life":
				c.SignOfLife()
			default:
				c.End(Classify(results[step]))
			}
		}
		if c.Health != want {
			t.Errorf("%s: got %+v, want %+v", script, c.Health, want)
		}
	}
}

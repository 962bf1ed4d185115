package monitor

import (
	"context"
	"errors"
	"io"
	"net"
	"net/url"
	"strings"
	"syscall"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

func TestErrorsOfTheNetworkAreSaidPlainly(t *testing.T) {
	for _, c := range []struct {
		cause error
		fault gauge.Fault
		says  string
	}{
		{syscall.ECONNREFUSED, gauge.Closed, "nothing listens"},
		{context.DeadlineExceeded, gauge.Unresponsive, "in time"},
		{syscall.EHOSTUNREACH, gauge.Unhealthy, "no route"},
		{io.EOF, gauge.Unhealthy, "closed the connection"},
		{&net.DNSError{Err: "no such host"}, gauge.Unhealthy, "cannot be looked up"},
	} {
		fault, problem := Classify(&url.Error{Op: "Get", URL: "http://gpu1:8000/health", Err: &net.OpError{Op: "dial", Net: "tcp", Err: c.cause}})
		if fault != c.fault || !strings.Contains(problem, c.says) || strings.Contains(problem, "dial tcp") {
			t.Errorf("%v is %s: %s", c.cause, fault, problem)
		}
	}
	if _, problem := Classify(errors.New("anything else")); problem != "anything else" {
		t.Errorf("another error became %q", problem)
	}
}

package monitor

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

const (
	// DefaultInterval is the time between readings of an engine's load.
	DefaultInterval = time.Second
	// CheckIntervals is how many of those pass between two health checks.
	CheckIntervals = 2
	// CheckTimeout bounds one health check.
	CheckTimeout = 5 * time.Second
	// MaxSilence is how long a check may wait with no other sign of life before the engine counts as silent.
	MaxSilence = 2 * time.Second
	// maxTimeouts is how many checks in a row must time out to make a fault. A
	// busy engine answers late; a dead one refuses, or says that it is unhealthy.
	maxTimeouts = 3
)

// Checks turns the results of one engine's health checks into its health. It does
// no I/O and reads no clock, so the simulator runs it too. The zero value is
// ready for use, by one goroutine at a time.
type Checks struct {
	gauge.Health
	timeouts int
	alive    bool // There was a sign of life since the check began, or since Waited.
	// Suspended is why the engine says that it serves nothing until it is woken, or empty.
	Suspended string
}

// Found returns the engine's health. A sleep explains checks that time out, as SGLang's do, while there is another sign of life.
func (c *Checks) Found() gauge.Health {
	found := c.Health
	if c.Suspended != "" && (c.Fault == gauge.NoFault || c.Fault == gauge.Unresponsive && !c.Silent) {
		found.Fault, found.Problem = gauge.Asleep, c.Suspended
	}
	return found
}

// Begin notes that a check has been sent.
func (c *Checks) Begin() { c.alive = false }

// SignOfLife notes that the engine has answered something else.
func (c *Checks) SignOfLife() { c.alive = true }

// Waited notes that the check has taken another MaxSilence.
func (c *Checks) Waited() { c.Silent, c.alive = !c.alive, false }

// End takes the check's result. The problem is empty if there is no fault.
func (c *Checks) End(fault gauge.Fault, problem string) {
	if fault == gauge.Unresponsive {
		c.timeouts++
		c.Silent = c.Silent && !c.alive
		if c.timeouts >= maxTimeouts {
			problem = fmt.Sprintf("%d health checks in a row timed out: %s", c.timeouts, problem)
		} else if c.Fault == gauge.NoFault {
			return
		}
	} else {
		c.timeouts, c.Silent = 0, false
	}
	c.Fault, c.Problem = fault, problem
}

// Classify returns the fault that a failed check or connection stands for, and says it in plain words.
func Classify(err error) (fault gauge.Fault, problem string) {
	network, isNetwork := errors.AsType[net.Error](err)
	switch {
	case err == nil:
		return gauge.NoFault, ""
	case errors.Is(err, syscall.ECONNREFUSED):
		return gauge.Closed, "nothing listens on its port (connection refused)"
	case isNetwork && network.Timeout():
		return gauge.Unresponsive, cmp.Or(plainly(err), "no answer came in time")
	}
	return gauge.Unhealthy, cmp.Or(plainly(err), err.Error())
}

// plainly words an error of the network, and returns "" for any other.
func plainly(err error) string {
	if e, ok := errors.AsType[*net.DNSError](err); ok {
		return fmt.Sprintf("its host name cannot be looked up (%s)", e.Err)
	}
	if e, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Sprintf("its certificate is not trusted (%v)", e.Err)
	}
	switch {
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return "there is no route to its machine"
	case errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE), errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return "it closed the connection before it had answered in full"
	case errors.Is(err, http.ErrSchemeMismatch):
		return "its URL has https, but it speaks plain HTTP"
	}
	return ""
}

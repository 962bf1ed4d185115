package proxy

import "log/slog"

// Tracing says what is recorded of each request.
type Tracing struct{}

// span is a request's identity in logs and traces.
type span struct{ id string }

func (x *exchange) beginSpan()      {}
func (x *exchange) endSpan(*Report) {}

// beginAttempt runs once x.worker and x.reservation are set, and endAttempt when that worker is done with.
func (x *exchange) beginAttempt()    {}
func (x *exchange) endAttempt(error) {}

// appendTrace appends header lines for the engine.
func (x *exchange) appendTrace(header []byte) []byte { return header }

// traceHeader reports whether a header is one that the router writes itself, to the engine and to the client.
func (x *exchange) traceHeader(string) bool { return false }

func (x *exchange) log() *slog.Logger { return x.Log }

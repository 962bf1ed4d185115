package testenv

import (
	"testing"
	"time"
)

// patience is far more than any condition needs, so that a slow machine passes.
const patience = time.Minute

// Await calls done until it reports true, and fails the test if that takes a
// minute. What completes the sentence "gave up waiting for".
func Await(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	AwaitWithin(tb, patience, what, done)
}

// AwaitWithin is Await for something slower, such as the start of a real engine.
// The pause between two calls of done grows from 1 ms to a 4,000th of the limit.
func AwaitWithin(tb testing.TB, limit time.Duration, what string, done func() bool) {
	tb.Helper()
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; !done(); pause = min(2*pause, limit/4000) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

// Package live runs the sizing rule of package scale in a router. It adds what that rule cannot
// know: which workers are starting (supply.go), what to say of a model that has none (answer.go,
// strangers.go), what the other routers say (peers.go), and when to give up on shrinking (cordon.go).
//
// Its waits are counted in intervals, so that a short interval makes all of them short.
//
// Each router publishes a message (message.go) as JSON on the bus in every interval.
// It also sends one at once when it connects, hears a new router, has a request for a
// model that had none lately, or leads and has a new answer. Unknown members are ignored.
// A router that may not use the subject gives its own answer.
//
// The sender is random, and started is the router's start in Unix nanoseconds. Of two
// that started together, the lower sender leads. A router that becomes the leader
// before it has run for the idle time keeps the last answer until then, unless it
// wants more workers. A router takes another's age only if that is over an interval
// less than its own, so that an echo cannot keep a model awake.
package live

package gauge

// A Fault is the way in which an engine fails its health checks.
type Fault string

// The faults. A router takes one that it does not know for Unhealthy.
const (
	NoFault Fault = ""
	// Unhealthy means that it answers with an error, or cannot be found.
	Unhealthy Fault = "unhealthy"
	// Unresponsive means that it does not answer in time. It may be frozen, or only busy.
	Unresponsive Fault = "unresponsive"
	// Closed means that it refuses connections.
	Closed Fault = "closed"
	// Asleep means that it says it is asleep or paused. It takes requests, and serves none until it is woken.
	Asleep Fault = "asleep"
)

// A Health is what health checks show of an engine. The zero value is a sound one.
type Health struct {
	Fault Fault `json:"fault,omitzero"`
	// Problem is the error behind the Fault.
	Problem string `json:"problem,omitzero"`
	// Silent says that a check is overdue, and that no reading of the load has come meanwhile.
	Silent bool `json:"silent,omitzero"`
	// Restarts counts the times that a new process was found in the old one's place.
	Restarts int `json:"restarts,omitzero"`
}

// Sound reports whether nothing is wrong now.
func (h Health) Sound() bool { return h.Fault == NoFault && !h.Silent }

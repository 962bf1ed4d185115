package live

import (
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/observe/scale"
)

const (
	// A message has at most maxItems in each of its lists, and no count over maxCount.
	maxItems, maxCount = 4096, 1 << 20
	// maxEntryBytes is the part of a message that may be given to the entries of /v1/models.
	maxEntryBytes = bus.MaxPayload / 2
	// never is the greatest age.
	never = age(365 * 24 * time.Hour / time.Millisecond)
)

// A message is what one router tells the others. doc.go says when it is sent.
type message struct {
	Sender  uint64 `json:"sender,string"`
	Started int64  `json:"started,string"`
	Gone    bool   `json:"gone,omitempty"`
	// Names has the models and the strangers.
	Names []name `json:"names,omitempty"`
	// Leads says that the sender takes itself for the leader. Only then does it give Rows.
	Leads bool  `json:"leads,omitempty"`
	Rows  []row `json:"rows,omitempty"`
}

type name struct {
	Name     string `json:"name"`
	Stranger bool   `json:"stranger,omitempty"`
	// These are the times since a request, since it had a worker or was asked about, and since it began to be served.
	Used age `json:"used"`
	Kept age `json:"kept"`
	Came age `json:"came"`
	// Entries come only from the leader, for a model that has no worker.
	Entries []entry `json:"entries,omitempty"`
}

type entry struct {
	ID      string          `json:"id"`
	Aliases []string        `json:"aliases,omitempty"`
	JSON    json.RawMessage `json:"entry"`
}

// An age is in milliseconds. Ages, unlike times, do not depend on routers' clocks agreeing.
type age int64

func ageOf(now, at time.Time) age { return min(max(age(now.Sub(at).Milliseconds()), 0), never) }

func (a age) before(now time.Time) time.Time {
	if a == never {
		return time.Time{}
	}
	return now.Add(-time.Duration(a) * time.Millisecond)
}

// entriesOf returns as many as fit in the room, which it reduces. A base model comes before its adapters.
func entriesOf(models []engine.Model, room *int) (entries []entry) {
	for _, model := range models {
		e := entry{model.ID, model.Aliases, model.JSON}
		text, err := json.Marshal(e)
		if err == nil && len(text) < *room && len(entries) < maxItems {
			entries, *room = append(entries, e), *room-len(text)-1
		}
	}
	return entries
}

func (n *name) models() (models []engine.Model) {
	for _, e := range n.Entries {
		models = append(models, engine.Model{ID: e.ID, Aliases: e.Aliases, JSON: e.JSON})
	}
	return models
}

func (r *row) key() scale.Group {
	role, _ := gauge.ParseRole(r.Role) // No role is NoRole, and parse has dropped those that are unknown.
	return scale.Group{Model: r.Model, Role: role}
}

var errRange = errors.New("a router's scaling advice has a value out of range")

func parse(payload []byte) (*message, error) {
	var m message
	if err := json.Unmarshal(payload, &m); err != nil {
		return nil, errors.New("a router's scaling advice is not the JSON that it should be")
	}
	if max(len(m.Names), len(m.Rows)) > maxItems || slices.ContainsFunc(m.Names, name.invalid) || slices.ContainsFunc(m.Rows, row.invalid) {
		return nil, errRange
	}
	m.Rows = slices.DeleteFunc(m.Rows, func(r row) bool { return r.key().Role.String() != r.Role })
	return &m, nil
}

func (n name) invalid() bool {
	unlisted := func(e entry) bool { return e.ID == "" || len(e.JSON) == 0 || e.JSON[0] != '{' }
	return min(n.Used, n.Kept, n.Came) < 0 || max(n.Used, n.Kept, n.Came) > never || n.Name == "" && !n.Stranger ||
		len(n.Entries) > maxItems || slices.ContainsFunc(n.Entries, unlisted)
}

func (r row) invalid() bool {
	return r.Model == "" || min(r.Workers, r.Wanted, r.Starting, r.WorkersPerPod) < 0 || max(r.Workers, r.Wanted, r.Starting, r.WorkersPerPod) > maxCount ||
		r.StartupSeconds < 0 || r.StartupSeconds > longestStart.Seconds()
}

package live

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/observe/scale"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// The router that has run longest is the leader, since it knows the most history, and the others repeat
// its rows. Each keeps sizing by itself meanwhile. All tell each other of requests, so any can wake a model.

const (
	subject = "scale"
	// A router is taken to have gone when it has been silent for lease, and for leastLease.
	lease, leastLease = intervals(3), 3 * time.Second
	maxPeers          = 256
)

// A peer is another router, with its latest message.
type peer struct {
	*message
	heardAt time.Time
}

// A gist is the part of a message whose change cannot wait for the next interval.
type gist struct {
	leads bool
	rows  []row
	// awake has every name, and says whether it has had a request lately.
	awake map[string]bool
}

func (s *Service) join(ctx context.Context, b *bus.Bus) error {
	subscription, err := b.Subscribe(b.Subject(subject), func(m bus.Message) error { return s.hear(time.Now(), m.Payload) })
	if err != nil {
		return err
	}
	s.outbox = make(chan []byte, 1)
	b.OnConnect(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.greet = true
		pause.Wake(s.wake)
	})
	s.running.Go(func() {
		for { // The bus counts what it cannot send, and the next message makes up for it.
			select {
			case payload := <-s.outbox:
				_ = b.Publish(b.Subject(subject), payload)
			case <-ctx.Done():
				farewell, _ := json.Marshal(message{Sender: s.id, Gone: true})
				_ = b.Publish(b.Subject(subject), farewell)
				_ = subscription.Unsubscribe() // It fails only if the connection is closed.
				return
			}
		}
	})
	return nil
}

func (s *Service) hear(now time.Time, payload []byte) error {
	m, err := parse(payload)
	if err != nil || m.Sender == s.id {
		return err
	}
	defer pause.Wake(s.wake)
	s.mu.Lock()
	defer s.mu.Unlock()
	known := s.peers[m.Sender] != nil
	switch {
	case m.Gone:
		delete(s.peers, m.Sender)
	case known || len(s.peers) < maxPeers:
		s.peers[m.Sender], s.greet = &peer{m, now}, s.greet || !known
	}
	// A time comes back from another router a little later than it went, and must not creep.
	slack := s.config.Interval
	for _, n := range m.Names {
		if own := s.models[n.Name]; own != nil {
			advance(&own.usedAt, n.Used.before(now), slack)
			advance(&own.keptAt, n.Kept.before(now), slack)
		} else if !n.Stranger {
			continue
		} else if st := s.stranger(n.Name); st != nil {
			advance(&st.calledAt, n.Used.before(now), slack)
			advance(&st.askedAt, n.Kept.before(now), slack)
		}
	}
	return nil
}

// leader returns nil if this router is the leader.
func (s *Service) leader(now time.Time) (leader *peer) {
	started, id := s.started.UnixNano(), s.id
	for _, p := range s.peers {
		if now.Sub(p.heardAt) > max(s.span(lease), leastLease) {
			delete(s.peers, p.Sender)
		} else if cmp.Or(cmp.Compare(p.Started, started), cmp.Compare(p.Sender, id)) < 0 {
			leader, started, id = p, p.Started, p.Sender
		}
	}
	return leader
}

// follow takes over what this router would need to succeed the leader, and returns the rows to repeat.
func (s *Service) follow(now time.Time, leader *peer) map[scale.Group]row {
	if leader == nil {
		return nil
	}
	given := map[scale.Group]row{}
	if !leader.Leads { // It has yet to find that it leads, so the last answer stands.
		for key, g := range s.groups() {
			if g.inherited {
				given[key] = g.last
			}
		}
		return given
	}
	for _, r := range leader.Rows {
		key := r.key()
		unknown := s.models[key.Model] == nil
		g := s.group(now, key)
		s.models[key.Model].borrowed = s.models[key.Model].borrowed || unknown
		given[key], g.inherited = r, true
		g.hearsay = cmp.Or(time.Duration(r.StartupSeconds*float64(time.Second)), g.hearsay)
		g.perPod, g.home = cmp.Or(g.perPod, r.WorkersPerPod), cmp.Or(g.home, r.Home)
		g.copy(now, &r)
	}
	named := map[string]bool{}
	for _, n := range leader.Names {
		if m := s.models[n.Name]; m != nil && !n.Stranger {
			named[n.Name], m.cameAt = true, n.Came.before(leader.heardAt)
			advance(&m.usedAt, n.Used.before(leader.heardAt), s.config.Interval)
			if len(m.entries) == 0 {
				m.entries, m.keptAt = n.models(), n.Kept.before(leader.heardAt)
			}
		}
	}
	maps.DeleteFunc(s.models, func(name string, m *model) bool { return m.borrowed && !named[name] })
	return given
}

// tell sends a message if one is due, or there is news.
func (s *Service) tell(now time.Time, leads, due bool) {
	if s.outbox == nil {
		return
	}
	m, says := message{Sender: s.id, Started: s.started.UnixNano()}, gist{awake: map[string]bool{}}
	if leads {
		m.Leads, says.leads, m.Rows, says.rows = true, true, s.rows, s.rows
	}
	for name, model := range s.models {
		says.awake[name] = now.Sub(model.usedAt) < s.span(leastIdle/2)
	}
	for name := range s.strangers {
		says.awake[name] = says.awake[name] || s.called(now, name)
	}
	if !due && !s.greet && reflect.DeepEqual(says, s.told) {
		return
	}
	s.told, s.greet = says, false
	room := maxEntryBytes
	for _, family := range slices.Sorted(maps.Keys(says.awake)) {
		if model := s.models[family]; model != nil {
			n := name{Name: family, Used: ageOf(now, model.usedAt), Kept: ageOf(now, model.keptAt), Came: ageOf(now, model.cameAt)}
			if leads && !model.listed {
				n.Entries = entriesOf(model.entries, &room)
			}
			m.Names = append(m.Names, n)
		} else if st := s.strangers[family]; family != anyModel || len(s.models) == 0 {
			m.Names = append(m.Names, name{Name: family, Stranger: true, Used: ageOf(now, st.calledAt), Kept: ageOf(now, st.askedAt)})
		}
	}
	payload, _ := json.Marshal(m) // Its entries have been marshalled before.
	select {
	case <-s.outbox: // The bus has stalled, and that message is out of date.
	default:
	}
	s.outbox <- payload
}

package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A rollout passes through every state in which stores cannot share, and each of its steps ends with a store that leaves or changes.
const (
	// sharingPolls is how long an obstacle must last: a new store must meet its peers, and a rollout's first old worker must leave.
	sharingPolls = 10
	// linkPolls is how long a link may fail during a rollout, in which no store's start or end should outlast it.
	linkPolls = 30
	// hashingPolls is how long a connector may take to hash large weights.
	hashingPolls = 600
	// stepPolls is how long after a step a new obstacle is put down to a rollout, and how long one that has gone is remembered.
	stepPolls = 600
	// rolloutPolls ends that patience, in a fleet that never stops changing.
	rolloutPolls = 3600
)

// slowLink is the share of an engine's prefill speed below which a link is named. One a little slower than prefill still pays while requests wait.
const slowLink = 0.5

// An obstacle is one reason why a store does not share.
type obstacle int

// They are in the order in which they are looked for, causes first.
const (
	notServing obstacle = iota
	oldConnector
	unhashed
	otherNamespace
	failingLink
	tooSlow
	undelivered
	obstacles
)

// A sharingRecord is what is remembered of a model's stores.
type sharingRecord struct {
	stores   map[string]storeIdentity // By worker, as of the last poll.
	stepEnds int                      // The poll until which a rollout is taken to be under way.
	spells   [obstacles]spell
}

type storeIdentity struct{ id, namespace string }

// A spell is a time in which some store of a model has had an obstacle.
type spell struct {
	began, seen int // Polls.
	run         int // Polls in a row.
	named       bool
}

// A hindered is a worker whose store has an obstacle.
type hindered struct {
	*workerView
	obstacle
	Finding
}

// checkSharing names the stores that do not share with the model's others, if any of them was told to.
func (m *modelCheck) checkSharing() {
	stores := slices.DeleteFunc(slices.Clone(m.ready), func(c *workerView) bool {
		return c.Store.Namespace == "" && c.HostBlocks+c.DiskBlocks == 0 && c.Store.Host == 0 // An older store or agent tells only of blocks and speeds.
	})
	m.sharing.noteSteps(m.polls, stores)
	if len(stores) < 2 || !slices.ContainsFunc(stores, func(c *workerView) bool { return c.Store.Serves || len(c.Store.Links) > 0 }) {
		return
	}
	for _, h := range m.findHindered(stores) {
		if m.sharing.lasts(m.polls, h.obstacle) {
			m.name(h.workerView, h.Finding)
		}
	}
}

func (r *sharingRecord) noteSteps(poll int, stores []*workerView) {
	before := r.stores
	r.stores = make(map[string]storeIdentity, len(stores))
	for _, c := range stores {
		r.stores[c.worker.ID] = storeIdentity{c.Store.ID, c.Store.Namespace}
	}
	for worker, was := range before {
		if is, stays := r.stores[worker]; !stays || is != was {
			r.stepEnds = poll + stepPolls
		}
	}
}

// lasts notes that a store has an obstacle at this poll, and reports whether that is more than a passing state.
// One that was named is named again after a restart that has not cured it.
func (r *sharingRecord) lasts(poll int, o obstacle) bool {
	s := &r.spells[o]
	switch {
	case s.run == 0 || poll-s.seen > stepPolls:
		*s = spell{began: poll, run: 1}
	case poll-s.seen > 1:
		s.run = 1
	case poll > s.seen:
		s.run++
	}
	s.seen = poll
	steady := s.run >= sharingPolls && (o != unhashed || s.run >= hashingPolls)
	s.named = s.named || steady && (poll >= r.stepEnds || poll-s.began >= rolloutPolls || o == failingLink && s.run >= linkPolls)
	return s.named && steady
}

// findHindered returns the first obstacle of each store.
func (m *modelCheck) findHindered(stores []*workerView) (found []hindered) {
	usual, workers := commonestNamespace(stores), map[string]*workerView{}
	allServe := true
	for _, c := range stores {
		workers[c.Store.ID], allServe = c, allServe && c.Store.Serves
	}
	for _, c := range stores {
		id, store, record := c.worker.ID, &c.Store, m.workerRecord(c.worker.ID)
		hinder := func(o obstacle, f Finding) { found = append(found, hindered{c, o, f}) }
		link, peer, fails := failingPeer(store, workers, allServe)
		limit, unfetched := slowLink*c.PrefillTokensPerSecond, record.unfetched.shows(unfetched)
		if record.slowLink { // Both speeds are estimates.
			limit *= 1.5
		}
		record.slowLink = store.Link.Speed > 0 && store.Link.Speed < limit
		switch {
		case !store.Serves:
			hinder(notServing, storeNotServing(id))
		case hasOldConnector(store):
			hinder(oldConnector, connectorTooOld(id))
		case gauge.Unhashed(store.Traits):
			hinder(unhashed, weightsUnhashed(id))
		case usual != nil && store.Namespace != usual.Store.Namespace:
			if !m.any(BlockSizeChanged) {
				hinder(otherNamespace, namespacesDiffer(c, usual))
			}
		case fails:
			hinder(failingLink, linkFails(id, peer, link.Problem))
		case record.slowLink:
			hinder(tooSlow, linkTooSlow(id, store.Link.Speed, c.PrefillTokensPerSecond))
		case unfetched:
			hinder(undelivered, fetchesUndelivered(id, record.unfetched.share()))
		}
	}
	return found
}

// hasOldConnector reports whether the engine's connector is from before sharing, when none gave traits.
func hasOldConnector(store *gauge.Store) bool {
	return len(store.Traits) == 0 && strings.Contains(store.Link.Problem, "connector")
}

func traitOf(store *gauge.Store, name string) (value string, has bool) {
	i := slices.IndexFunc(store.Traits, func(t gauge.Trait) bool { return t.Name == name })
	if i < 0 {
		return "", false
	}
	return store.Traits[i].Value, true
}

// commonestNamespace returns the first worker that has it, of those whose stores could share, or nil if there are none.
func commonestNamespace(stores []*workerView) (usual *workerView) {
	counts, first := map[string]int{}, map[string]*workerView{}
	for _, c := range stores {
		name := c.Store.Namespace
		if !c.Store.Serves || hasOldConnector(&c.Store) || gauge.Unhashed(c.Store.Traits) {
			continue
		}
		counts[name]++
		if first[name] == nil {
			first[name] = c
		}
		if usual == nil || counts[name] > counts[usual.Store.Namespace] {
			usual = first[name]
		}
	}
	return usual
}

// failingPeer returns a link of the store that fails, and a name for its far end. It passes over a peer that has
// left or serves another model, unless the store knows it only by its address. That may be a store which does not serve, and is named for it.
func failingPeer(store *gauge.Store, workers map[string]*workerView, allServe bool) (_ gauge.Link, peer string, fails bool) {
	for _, link := range store.Links {
		switch far := workers[link.Peer]; {
		case link.Problem == "":
		case far != nil && far.Store.Serves:
			return link, "that of " + far.worker.ID, true
		case strings.Contains(link.Peer, ":") && allServe:
			link.Problem = strings.TrimPrefix(link.Problem, link.Peer+": ")
			return link, link.Peer, true
		}
	}
	for _, id := range slices.Sorted(maps.Keys(workers)) {
		if _, known := store.LinkFrom(id); !known && id != store.ID && workers[id].Store.Serves {
			return gauge.Link{Problem: "it is none of the peers that this store knows: check --peer or --bus, and the secret"}, "that of " + workers[id].worker.ID, true
		}
	}
	return store.Link, "its peers", store.Link.Problem != "" && allServe
}

func storeNotServing(worker string) Finding {
	return Finding{
		Kind:    CannotShare,
		Problem: fmt.Sprintf("The store of %s does not serve peers, though others of the model share their caches, so what it holds is of use on its own machine alone.", worker),
		Cure:    "Give the store --peer-listen and the others' secret. If it or its agent is from before sharing, upgrade it first.",
	}
}

func connectorTooOld(worker string) Finding {
	return Finding{
		Kind:    CannotShare,
		Problem: fmt.Sprintf("The connector of %s is too old to wait for blocks from other stores, so its store fetches none.", worker),
		Cure:    "Upgrade the stoker-vllm package in the engine's environment, and restart the engine.",
	}
}

func weightsUnhashed(worker string) Finding {
	return Finding{
		Kind:    CannotShare,
		Problem: fmt.Sprintf("The connector of %s has not hashed the model's weights, so no other machine can tell that it runs the same.", worker),
		Cure:    "Look for the cause in the engine's log, or give the connector's setting weights the same value on every machine.",
	}
}

// namespacesDiffer names traits in the connector's order, in which the digests that follow from others come last.
func namespacesDiffer(odd, usual *workerView) Finding {
	const mostNamed = 3
	var names, differences []string
	for _, trait := range odd.Store.Traits {
		if value, has := traitOf(&usual.Store, trait.Name); has && value != trait.Value && len(names) < mostNamed {
			names, differences = append(names, trait.Name), append(differences, fmt.Sprintf("%s (%.48q against %.48q)", trait.Name, trait.Value, value))
		}
	}
	if len(names) == 0 {
		return Finding{
			Kind:    CannotShare,
			Problem: fmt.Sprintf("The blocks of %s are of another kind than those of %s, so their stores cannot share them.", odd.worker.ID, usual.worker.ID),
			Cure:    "Give the engines the same weights, version, dtypes, parallelism and connector.",
		}
	}
	return Finding{
		Kind:    CannotShare,
		Problem: fmt.Sprintf("The engine of %s differs from that of %s in %s, so their stores cannot share blocks.", odd.worker.ID, usual.worker.ID, strings.Join(differences, " and ")),
		Cure:    fmt.Sprintf("Restart the engine with the same %s as %s.", names[0], usual.worker.ID),
	}
}

func linkFails(worker, peer, cause string) Finding {
	return Finding{
		Kind:    CannotShare,
		Problem: fmt.Sprintf("The store of %s cannot fetch from %s (%s).", worker, peer, cause),
		Cure:    "Give every store the same secret and TLS settings, open its --peer-listen port to the others, and name it to them with --peer or put them all on one --bus.",
	}
}

func linkTooSlow(worker string, link, prefill float64) Finding {
	return Finding{
		Kind:    CannotShare,
		Problem: fmt.Sprintf("The store of %s fetches %.0f tokens a second and its engine computes %.0f, so a fetch pays only for a request that waits long anyway.", worker, link, prefill),
		Cure:    "Put --peer-listen on a faster network, or halve the bytes of a token with an fp8 KV cache.",
	}
}

func fetchesUndelivered(worker string, share float64) Finding {
	return Finding{
		Kind:    CannotShare,
		Problem: fmt.Sprintf("Fetches often bring nothing: %s computed %s of the tokens that its store was asked to fetch.", worker, percent(share)),
		Cure:    "Look for the cause in the store's log and metrics, and behind agents see that the bus allows the subjects under prefetch.",
	}
}

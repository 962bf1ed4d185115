package diagnose

import (
	"cmp"
	"slices"

	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// A dialectRecord is what is remembered of a group of workers that make the same tokens.
type dialectRecord struct {
	served [prompt.Faults]uint64
	falls  [prompt.Faults]indicator
}

// checkTokens names every lasting fall from exact local hashing.
func (m *modelCheck) checkTokens() {
	records := map[*prompt.Hasher]*dialectRecord{}
	for _, d := range m.fleet.Catalog.Dialects(m.model) {
		r := cmp.Or(m.dialects[d.Hasher], new(dialectRecord))
		records[d.Hasher] = r
		members := slices.DeleteFunc(slices.Clone(m.ready), func(c *workerView) bool {
			_, member := slices.BinarySearch(d.Workers, c.worker.ID)
			return !member || c.Info.NoPrefixCache || m.workerRecord(c.worker.ID).noReuse.shown
		})
		if falls := r.observe(d.Hasher.Served()); len(members) > 0 {
			m.checkDialect(d, members, falls)
		}
	}
	m.dialects = records
}

// observe takes a dialect's counts, and returns the faults that a share of its recent requests have met.
func (r *dialectRecord) observe(served [prompt.Faults]uint64) (shown []prompt.Fault) {
	var all uint64
	for fault, count := range served {
		all += count - r.served[fault]
	}
	for fault := prompt.NoFault + 1; fault < prompt.Faults; fault++ {
		if all > 0 {
			r.falls[fault].observe(inexact, float64(served[fault]-r.served[fault]), float64(all))
		}
		if r.falls[fault].shows(inexact) {
			shown = append(shown, fault)
		}
	}
	r.served = served
	return shown
}

func (m *modelCheck) checkDialect(d catalog.Dialect, members []*workerView, falls []prompt.Fault) {
	standing, kind := d.Hasher.Standing(), members[0].Info.Kind
	asked := kind.Traits().Tokenize != nil
	events := slices.ContainsFunc(members, func(c *workerView) bool { return c.Events })
	for _, c := range members {
		switch {
		case standing == prompt.NoTokenizer && (asked || events): // Otherwise matching by text loses nothing.
			m.name(c, noTokenizer(kind, d.Lack))
		case standing == prompt.TokenizerDiffers, standing == prompt.TemplateDiffers:
			m.name(c, tokensDiffer(standing, false))
		}
	}
	for _, fault := range falls {
		switch {
		case standing != prompt.NoFault:
		case fault == prompt.TokenizerDiffers, fault == prompt.TemplateDiffers:
			m.name(nil, tokensDiffer(fault, true))
		case fault == prompt.TemplateFails:
			m.name(nil, templateFails(d.Hasher.TemplateFailure()))
		case fault == prompt.Unconfirmed && events:
			m.name(nil, tokensUnconfirmed(kind))
		}
	}
}

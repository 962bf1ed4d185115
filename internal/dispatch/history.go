package dispatch

import (
	"slices"
	"time"
)

const (
	// deathWindow is how long after failing a request an engine's death is put down to it.
	deathWindow = 30 * time.Second
	// historyLife is how long a request is remembered after the last news of it.
	historyLife = 10 * time.Minute
)

// A Life is how one of a model's workers has fared. One that has lately left after an outage still has one.
type Life struct {
	ID    string
	Ready bool
	// DownAt is when it last went down, and OutAt when it last went down or was ejected.
	DownAt, OutAt time.Time
}

// A strike is a way of failing that a dying engine has.
type strike uint8

const (
	noStrike strike = iota
	// crash is an error or a broken connection. It was deadly if the worker then goes down.
	crash
	// hang is silence. It was deadly also if the worker is ejected.
	hang
)

// A visit is a request's stay on one engine, over all its copies.
type visit struct {
	worker string
	sentAt time.Time
	// running counts this router's copies there, and afar says that another router has one.
	running int
	afar    bool

	strike   strike
	struckAt time.Time
	diedAt   time.Time // Zero unless the engine has died of it, as far as anyone can tell.
}

func (v *visit) dead() bool { return !v.diedAt.IsZero() }

func (v *visit) hit(now time.Time, s strike) {
	if s > v.strike || s == hang {
		v.strike, v.struckAt = s, now
	}
}

// review looks for the engine's death, and drops a strike that the engine has outlived.
func (v *visit) review(now time.Time, lives []Life) {
	if v.strike == noStrike || v.dead() {
		return
	}
	var life Life
	if i := slices.IndexFunc(lives, func(l Life) bool { return l.ID == v.worker }); i >= 0 {
		life = lives[i]
	}
	near := func(t time.Time) bool { return t.After(v.sentAt) && t.Sub(v.struckAt) <= deathWindow }
	switch {
	case near(life.DownAt):
		v.diedAt = life.DownAt
	case v.strike == hang && near(life.OutAt):
		v.diedAt = life.OutAt
	case life.ID == "":
		v.strike = noStrike
	case now.Sub(v.struckAt) > deathWindow && (v.strike == crash || !life.Ready): // A hang may go unnoticed on an engine with no other work.
		v.strike = noStrike
	}
}

// A history is the engines that one request has reached and may have harmed.
type history struct {
	fingerprint uint64
	visits      []*visit
	// calls counts its copies in this router, and copied says that there have been several at once.
	calls  int
	copied bool
	// extended, unless 0, is the number of engines that it may reach because its guilt is in doubt.
	extended int
	newsAt   time.Time
}

// tidy drops the visits that have left no mark.
func (h *history) tidy() {
	h.visits = slices.DeleteFunc(h.visits, func(v *visit) bool { return v.strike == noStrike && v.running == 0 && !v.afar })
}

// open returns the visit that a copy sent to the worker at this time belongs to, or nil.
func (h *history) open(worker string, sentAt time.Time) *visit {
	for _, v := range h.visits {
		if v.worker == worker && (!v.dead() || sentAt.Before(v.diedAt)) {
			return v
		}
	}
	return nil
}

func (h *history) visit(worker string, sentAt time.Time) *visit {
	v := h.open(worker, sentAt)
	if v == nil {
		v = &visit{worker: worker, sentAt: sentAt}
		h.visits = append(h.visits, v)
	}
	return v
}

// survivors lists the workers that it has reached and not killed.
func (h *history) survivors() []string {
	workers := []string{}
	for _, v := range h.visits {
		if !v.dead() {
			workers = append(workers, v.worker)
		}
	}
	return workers
}

func (h *history) kills() (n int) {
	for _, v := range h.visits {
		if v.dead() {
			n++
		}
	}
	return n
}

// shared counts the workers that have failed both requests.
func (h *history) shared(other *history) (n int) {
	for _, v := range h.visits {
		if v.strike != noStrike && slices.ContainsFunc(other.visits, func(o *visit) bool { return o.strike != noStrike && o.worker == v.worker }) {
			n++
		}
	}
	return n
}

// elsewhere counts the workers that it never reached and that have failed since it
// set out, and reports whether all such workers have.
func (h *history) elsewhere(lives []Life) (failed int, all bool) {
	since, all := h.visits[0].sentAt, true
	for _, life := range lives {
		switch {
		case slices.ContainsFunc(h.visits, func(v *visit) bool { return v.worker == life.ID }):
		case life.OutAt.After(since):
			failed++
		case life.Ready:
			all = false
		}
	}
	return failed, all
}

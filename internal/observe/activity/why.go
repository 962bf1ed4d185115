package activity

import (
	"cmp"
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/route"
)

// notableWait is more than reading and tokenizing a usual request take.
const notableWait = 100 * time.Millisecond

var bars = [...]string{
	route.BarDown:       "it was down",
	route.BarEjected:    "it had been ejected",
	route.BarDraining:   "it was draining",
	route.BarSilent:     "it had stopped answering",
	route.BarAvoided:    "it had failed this request or one like it",
	route.BarRecovering: "it was getting only part of its share after a fault",
	route.BarCordoned:   "it was cordoned",
	route.BarUnsuited:   "its context was too short, or the request was not allowed there",
}

// why puts the facts behind a decision into a sentence or two.
func (d *decision) why(policy string) string {
	if !d.placed || d.stage == dispatch.Queued {
		return cmp.Or(stages[d.stage].text, d.problem(), "No worker of the fleet took it.")
	}
	text := d.whyPlaced(policy)
	if prefiller := d.last().Prefiller; prefiller != "" {
		text = "Split, with the prompt on " + prefiller + ". " + text
	}
	if d.fetched > 0 {
		text += " " + d.fetching()
	}
	if d.retries+d.migrations > 0 {
		text = "An earlier attempt failed. " + text
	}
	if wait := time.Duration(d.wait) * time.Microsecond; wait >= notableWait {
		text += fmt.Sprintf(" Finding a worker took %.1f s.", wait.Seconds())
	}
	return text
}

// fetching says what the worker's store was asked to fetch, and how much of that the engine went without.
func (d *decision) fetching() string {
	text := fmt.Sprintf("Its store was asked to fetch %s of the prompt from %s", d.share(d.fetched), d.fetchedFrom)
	switch {
	case !d.counted:
		return text + "."
	case d.cached <= d.own():
		return text + ", but the engine computed that."
	case d.cached < d.expected-d.fetched/10: // A sound engine may compute its last block again.
		return text + ", but the engine computed some of that."
	}
	return text + "."
}

func (p *placement) whyPlaced(policy string) string {
	here := p.own()
	switch {
	case p.pinned:
		return "Pinned here, by a header or a stored response."
	case p.barred.Tokens > here:
		return fmt.Sprintf("%s held more of the prompt (%s against %s), but %s.", p.barred.Worker, p.share(p.barred.Tokens), p.share(here), bars[p.barred.By])
	case p.candidates == 1:
		return "The only worker that could take it."
	case policy != route.Policies()[0]:
		return fmt.Sprintf("Chosen by the %s policy. It held %s of the prompt, and the best other worker %s.", policy, p.share(here), p.share(p.elsewhere))
	case p.light:
		return "It generates no text, so load decided."
	case here > p.elsewhere:
		return fmt.Sprintf("%s; the next best held %s.", p.holding(), p.share(p.elsewhere))
	case here < p.elsewhere:
		return fmt.Sprintf("Another worker held more of the prompt (%s against %s), but load made this one the better choice.", p.share(p.elsewhere), p.share(here))
	case here > 0:
		return fmt.Sprintf("Several workers held the same %s of the prompt, so load decided: %s.", p.share(here), p.load())
	}
	return fmt.Sprintf("No worker held any of the prompt, so load decided: %s.", p.load())
}

// holding says how much of the prompt the worker had, and how that was known.
func (p *placement) holding() string {
	share := p.share(p.own())
	switch {
	case p.blind:
		return "Earlier requests had sent " + share + " of the prompt here"
	case p.predicted > p.held:
		return "A request just before had sent " + share + " of the prompt here"
	case p.held > p.confirmed:
		return fmt.Sprintf("It held %s of the prompt, %s in host memory or on disk", share, p.share(p.held-p.confirmed))
	}
	return "It held " + share + " of the prompt"
}

func (p *placement) load() string {
	if p.occupancy <= 1 {
		return "this one was idle"
	}
	return fmt.Sprintf("this one had %d in flight", p.occupancy-1)
}

// share writes tokens as a part of the prompt.
func (p *placement) share(tokens int) string {
	if tokens == 0 {
		return "none"
	}
	if percent := 100 * tokens / max(p.prompt, tokens); percent > 0 {
		return fmt.Sprintf("%d%%", percent)
	}
	return "under 1%"
}

package migrate

import (
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// These bound the work that stop strings can ask for at a seam.
const maxStops, maxStopBytes = 256, 256

// stops looks for the stop strings that the client's text ends in the start of. The new engine cannot see those.
type stops struct {
	begun []stop
	keeps bool // The request wants the stop string in its output.
	// held is text that may yet be the rest of one, and met is one that is complete.
	held, met string
}

type stop struct{ whole, rest string }

func (m *seam) watchStops(r *prompt.Request, text string) {
	s := &m.stops
	s.keeps = has(r, "include_stop_str_in_output", "no_stop_trim")
	for _, v := range append(slices.Collect(r.Get("stop").Elements()), r.Get("stop")) {
		if v.Kind() != jsonscan.String {
			continue
		}
		for whole, n := strings.Clone(v.Text()), 1; n < min(len(whole), maxStopBytes) && len(s.begun) < maxStops; n++ {
			if strings.HasSuffix(text, whole[:n]) {
				s.begun = append(s.begun, stop{whole, whole[n:]})
			}
		}
	}
}

// filter returns the part of a delta that may be sent now. If that is of another kind than the open one, it adds what is held to before.
func (s *stops) filter(before *[]dialect.Delta, open dialect.Kind, d dialect.Delta) dialect.Delta {
	if len(s.begun) == 0 {
		return d
	}
	if d.Kind != open {
		*before = s.flush(*before, open)
		return d
	}
	text := s.held + d.Text
	d.Text, s.held = "", ""
	for _, stop := range s.begun {
		if strings.HasPrefix(text, stop.rest) {
			s.met = stop.whole
			if s.keeps {
				d.Text = stop.rest
			}
			return d
		}
	}
	s.begun = slices.DeleteFunc(s.begun, func(stop stop) bool { return !strings.HasPrefix(stop.rest, text) })
	if len(s.begun) > 0 {
		s.held = strings.Clone(text)
	} else {
		d.Text = text
	}
	return d
}

// flush appends the text that has proved to be no stop string.
func (s *stops) flush(dst []dialect.Delta, open dialect.Kind) []dialect.Delta {
	if s.held != "" {
		dst = append(dst, dialect.Delta{Kind: open, Text: s.held})
	}
	s.begun, s.held = nil, ""
	return dst
}

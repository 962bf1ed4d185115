package workload

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

// AllModels is the name that takes every model of a trace for one.
const AllModels = "all"

// A Source is a trace, with what its file says about it.
type Source struct {
	Requests Trace
	// Model is empty unless the requests are of one model, and name it.
	Model string
	// Fleet is the one that served most of a recording's requests.
	Fleet
	// ClosedLoop says that the trace times turns from the end of the reply before.
	ClosedLoop bool
	// Notes are sentences that a reader of the results should see.
	Notes []string
}

// A Fleet has the sizes of a model's workers. Each is 0 when it is unknown.
type Fleet struct {
	BlockSize int
	// Ranks is the number of caches, and CacheTokens their mean size.
	Ranks, CacheTokens int
}

func (s *Source) note(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}

func comma(n int) string { return humanize.Comma(int64(n)) }

// A choice says which of a file's requests are wanted.
type choice struct {
	// model must be in the file, while likely is taken only if the file has several and that is among them.
	model, likely string
	// first, unless 0, lets a reader drop all but so many of each model's earliest requests.
	first int
}

// keepModel returns the lines of the chosen model. Counts has the requests of each in the whole file, with "" for those that name none.
func (s *Source) keepModel(lines []line, counts map[string]int, c choice) ([]line, error) {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(counts)), func(name string) bool { return name == "" })
	var listed []string
	for _, name := range names[:min(len(names), 8)] {
		listed = append(listed, fmt.Sprintf("%.80q (%s)", name, comma(counts[name])))
	}
	list := strings.Join(listed, ", ")
	if len(names) > len(listed) {
		list += " and others"
	}
	switch {
	case c.model == AllModels && counts[AllModels] == 0:
		if len(names) > 1 {
			s.note("The trace's models are taken for one: %s.", list)
		}
		return lines, nil
	case c.model != "" && counts[c.model] == 0:
		return nil, fmt.Errorf("--trace-model %.80q is not among the trace's models: %s", c.model, cmp.Or(list, "it names none"))
	case len(names) == 0:
		return lines, nil
	case len(names) == 1:
		s.Model = names[0]
		if counts[""] > 0 {
			s.note("%s requests name no model, and are taken to be for %.80q.", comma(counts[""]), s.Model)
		}
		return lines, nil
	case c.model == "" && (c.likely == "" || counts[c.likely] == 0):
		return nil, fmt.Errorf("the trace has requests for several models: %s; choose one with --trace-model NAME, or take them for one with --trace-model all", list)
	}
	s.Model = cmp.Or(c.model, c.likely)
	s.note("Only the requests for %.80q are used, of %s.", s.Model, list)
	return slices.DeleteFunc(lines, func(l line) bool { return l.model != s.Model }), nil
}

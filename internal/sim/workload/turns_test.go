package workload

import (
	"slices"
	"testing"
)

func TestPreviousTurns(t *testing.T) {
	// An id stands for 100 tokens, and 0 is a common system prompt.
	prompt := func(tokens int, ids ...uint64) Request {
		return Request{InputTokens: tokens, IDs: ids, TokensPerID: 100}
	}
	for name, c := range map[string]struct {
		trace Trace
		want  []int
	}{
		"a partial last id changes": {Trace{prompt(250, 0, 1, 2), prompt(420, 0, 1, 3, 4, 5), prompt(500, 0, 1, 3, 4, 6)}, []int{-1, 0, 1}},
		"two conversations":         {Trace{prompt(200, 0, 1), prompt(200, 0, 2), prompt(300, 0, 2, 3), prompt(300, 0, 1, 4)}, []int{-1, -1, 1, 0}},
		"turns shorter than an id":  {Trace{prompt(210, 0, 1, 2), prompt(250, 0, 1, 3), prompt(290, 0, 1, 4)}, []int{-1, 0, 1}},
		"a fork":                    {Trace{prompt(200, 0, 1), prompt(300, 0, 1, 2), prompt(300, 0, 1, 3)}, []int{-1, 0, 0}},
		"the same prompt again":     {Trace{prompt(200, 0, 1), prompt(200, 0, 1)}, []int{-1, -1}},
		"an earlier part changed":   {Trace{prompt(300, 0, 1, 2), prompt(400, 0, 1, 3, 4)}, []int{-1, -1}},
		"short questions":           {Trace{prompt(300, 0, 1, 2), prompt(110, 0, 3), prompt(150, 0, 4), prompt(300, 0, 5, 6)}, []int{-1, -1, -1, -1}},
		"a short question is first": {Trace{prompt(110, 0, 1), prompt(300, 0, 2, 3), prompt(120, 0, 4), prompt(130, 0, 5)}, []int{-1, 0, 0, 0}},
		"less than one id":          {Trace{prompt(10, 1), prompt(20, 2), prompt(200, 1, 3)}, []int{-1, -1, 0}},
	} {
		if got := c.trace.PreviousTurns(); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

package workload

// PreviousTurns returns, for each request, the place of the earlier one whose
// prompt it continues, or -1.
//
// Unless the trace says so itself, a prompt continues another if it is longer and begins with all of that one's
// whole ids. The last, partial id is left out, because it changes as the text
// grows. Those ids must end with one that no earlier prompt had, or a short
// question under a common system prompt would be continued by everything after it.
func (t Trace) PreviousTurns() []int {
	// A prefix is the ids of some prompt, up to any of them.
	type prefix struct {
		turn   int32 // One more than the place of the latest prompt that ends here, or 0.
		passed bool  // Some prompt goes beyond it by a whole id.
	}
	prefixes, previous := map[uint64]prefix{}, make([]int, len(t))
	latest := map[int32]int{} // One more than the place of each Conversation's latest turn.
	for n, r := range t {
		previous[n] = -1
		if r.Conversation != 0 {
			previous[n], latest[r.Conversation] = latest[r.Conversation]-1, n+1
			continue
		}
		whole := r.InputTokens / r.TokensPerID
		key := uint64(r.TokensPerID)
		for i, id := range r.IDs {
			key = combine(key, id)
			p, seen := prefixes[key]
			grows := p.turn > 0 && r.InputTokens > t[p.turn-1].InputTokens
			if grows {
				previous[n] = int(p.turn - 1)
			}
			switch {
			case i < whole-1:
				p.passed = true
			case !seen, grows && !p.passed:
				p.turn = int32(n + 1)
			}
			prefixes[key] = p
		}
	}
	return previous
}

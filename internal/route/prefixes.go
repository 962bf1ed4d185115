package route

// prefixes keeps the two longest prefixes of the surveyed prompt that any ranks
// hold, so that the longest on a rank other than the chosen one is known with no
// further pass. The zero value has none.
type prefixes struct {
	first         *target
	longest, next int // In tokens.
}

// note takes in a prefix that a rank holds.
func (h *prefixes) note(t *target, tokens int) {
	switch {
	case tokens <= h.next:
	case t == h.first:
		h.longest = max(h.longest, tokens)
	case tokens > h.longest:
		h.first, h.longest, h.next = t, tokens, h.longest
	default:
		h.next = tokens
	}
}

// besides returns the longest prefix on any rank but t.
func (h *prefixes) besides(t *target) int {
	if t == h.first {
		return h.next
	}
	return h.longest
}

package prompt

import (
	"context"
	"slices"
)

// A Difference is how far an engine's tokens are from ours.
type Difference uint8

// The differences, least first.
const (
	NoDifference     Difference = iota
	TemplateDiffers             // Plain text gives the same tokens, and a chat does not.
	TokenizerDiffers            // Not even plain text does.
)

// Differing returns the worst Difference that keeps the Hasher from using its
// own tokens for some kind of request.
func (h *Hasher) Differing() (worst Difference) {
	for s := range shapeCount {
		if h.shapes[s].verdict.Load() == differs {
			worst = max(worst, API(s/shapesPerAPI).difference())
		}
	}
	return worst
}

// difference returns what it means when the tokens of the API's requests differ.
func (a API) difference() Difference {
	if a == Completion {
		return TokenizerDiffers
	}
	return TemplateDiffers
}

// Compare asks one engine for the tokens of a text and of a chat, and compares
// them with the Hasher's own. It reports false if either side has none.
func (h *Hasher) Compare(ctx context.Context, engine Remote) (_ Difference, compared bool) {
	codec := h.codec.Load()
	if codec == nil || engine == nil {
		return NoDifference, false
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	for _, r := range probes(h.config.Model) {
		if s := shapeOf(r); s != shape(Completion)*shapesPerAPI && s != shape(Chat)*shapesPerAPI {
			continue
		}
		ours, err := codec.Tokens(nil, r)
		if err != nil {
			continue // A base model has no template.
		}
		theirs, err := engine(ctx, r)
		if isOutage(err) {
			return NoDifference, false
		}
		if err == nil && !slices.Equal(ours, theirs) {
			return r.API.difference(), true
		}
		compared = compared || err == nil
	}
	return NoDifference, compared
}

// Readopt checks the Hasher's codec against the engines afresh, as after they were mended.
func (h *Hasher) Readopt(ctx context.Context) {
	if codec := h.codec.Load(); codec != nil {
		h.Adopt(ctx, codec)
	}
}

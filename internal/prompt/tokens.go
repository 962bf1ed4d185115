package prompt

import "context"

// Tokens returns the tokens of r: our own if they can be trusted to their end, and else
// those of remote, which may be nil. Unlike Blocks it counts nothing and remembers nothing.
func (h *Hasher) Tokens(ctx context.Context, r *Request, remote Remote) ([]uint32, error) {
	err := errNoCodec
	if state := &h.shapes[shapeOf(r)]; h.config.Codec != nil && !state.is(differs) && !state.is(endDiffers) {
		turn, ok := takeTurn(ctx, r)
		if !ok {
			return nil, ctx.Err()
		}
		var tokens []uint32
		tokens, err = h.config.Codec.Tokens(nil, r)
		if turn.end(); err == nil {
			return tokens, nil
		}
	}
	if r.hasIDs() {
		if tokens, ok := r.prompt.AppendUint32s(nil); ok {
			return tokens, nil
		}
	}
	if remote == nil {
		return nil, err
	}
	answer, err := h.trusted(remote.within(ctx, r, checkTimeout))
	return answer.Tokens, err
}

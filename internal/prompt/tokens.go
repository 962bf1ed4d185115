package prompt

import "context"

// Tokens returns the tokens of r: our own if they can be trusted, and else those of
// remote, which may be nil. Unlike Blocks it counts nothing and remembers nothing.
func (h *Hasher) Tokens(ctx context.Context, r *Request, remote Remote) ([]uint32, error) {
	err := errNoCodec
	if codec := h.codec.Load(); codec != nil && h.shapes[shapeOf(r)].verdict.Load() != differs {
		turn, ok := takeTurn(ctx, r)
		if !ok {
			return nil, ctx.Err()
		}
		var tokens []uint32
		tokens, err = codec.Tokens(nil, r)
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
	ctx, cancel := context.WithTimeout(ctx, r.engineTimeout())
	defer cancel()
	return remote(ctx, r)
}

package prompt

import (
	"context"
	"fmt"
	"runtime"

	"github.com/stoker-llm/stoker/kv"
)

// Turning a body into hashes needs only a CPU, but can take a hundred times the
// body's size in memory. So large bodies take turns, and the largest take fewer.
// A body waits only for those of about its own size.
var turns = [...]struct {
	from  int // Bytes.
	taken chan struct{}
}{
	{16 << 20, newTurns(16)},
	{2 << 20, newTurns(4)},
	{256 << 10, newTurns(1)},
	{32 << 10, newTurns(1)},
}

func newTurns(cpusEach int) chan struct{} {
	return make(chan struct{}, (runtime.GOMAXPROCS(0)+cpusEach-1)/cpusEach)
}

// A turn is nil for a body that is too small to need one.
type turn chan struct{}

// takeTurn waits for r's turn, and reports false if ctx ends first.
func takeTurn(ctx context.Context, r *Request) (turn, bool) {
	for _, class := range &turns {
		if len(r.body.Raw()) >= class.from {
			select {
			case class.taken <- struct{}{}:
				return class.taken, true
			case <-ctx.Done():
				return nil, false
			}
		}
	}
	return nil, true
}

func (t turn) end() {
	if t != nil {
		<-t
	}
}

// ownBlocks makes the hashes that need no engine: those of our tokens, or else
// those of the bytes and the reason. If ctx ends before its turn, there are none.
func (h *Hasher) ownBlocks(ctx context.Context, r *Request, s shape, layout kv.Hasher) (b Blocks, err error) {
	turn, ok := takeTurn(ctx, r)
	if !ok {
		return Blocks{Tokens: len(r.body.Raw()) / bytesPerToken, Method: Bytes}, nil
	}
	defer turn.end()
	if b, err = h.localBlocks(r, s, layout); err == nil {
		return b, nil
	}
	w := newWorkspace()
	defer w.release()
	return w.byteBlocks(r, layout), err
}

const growthFactor, growthSpare = 8, 1 << 20

func mostText(r *Request) int { return growthFactor*len(r.body.Raw()) + growthSpare }

// checkGrowth refuses a chat's text that is out of proportion to its body, and so to
// the turn that it took. Some templates repeat the tools at each of many messages.
func (w *workspace) checkGrowth(r *Request) error {
	size := 0
	for _, piece := range w.pieces {
		size += len(piece.Data)
	}
	if size > mostText(r) {
		return fmt.Errorf("the chat template makes a text of more than %d MiB plus %d times the request", growthSpare>>20, growthFactor)
	}
	return nil
}

package dialect

import (
	"errors"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

const (
	// maxReply bounds the bytes that are kept of one reply: about a million tokens.
	maxReply = 4 << 20
	// blockBytes is what a block counts for, apart from its strings.
	blockBytes = 256
)

// Why a Reply cannot be taken further. Clients see these words.
var (
	ErrUnread  = errors.New("it holds an event that the router cannot read")
	ErrTooLong = errors.New("its text is over 4 MiB")
	ErrFraming = errors.New("it broke off while one of its parts was being opened or closed")
)

// A Block is a run of one kind of output, or one call.
type Block struct {
	Kind Kind
	Text []byte
	// These are as in the Delta that started it.
	ID, Name, Namespace string
	Custom              bool

	call                       int
	spelling, item, part, done string
	closed                     bool
}

// A Reply is a stream as far as it has come. It can be put back to where it was last sent, so the
// events after that may be withheld from the client. Set the exported fields before use.
type Reply struct {
	API prompt.API
	// Model is the request's, for an engine that names it only at the end.
	Model string
	// WantsUsage says that a stream of chunks ends with its usage.
	WantsUsage bool
	// AlwaysCompletes says that a Responses stream ends with response.completed even if it is incomplete.
	// NamesPhases says that its messages tell the preamble of a call from an answer.
	AlwaysCompletes, NamesPhases bool

	blocks []Block
	state
	sent struct {
		state
		blocks int
		last   Block
	}
}

type state struct {
	head               string
	sequence           int // Of the next event.
	finish, stopString string
	usage              *Usage
	obstacle           error
	size, length       int  // Of all that is kept, and of the output alone.
	pieces, calls      int  // Deltas with text, and blocks that are calls.
	shown              int  // Events with something to show.
	framing            bool // A block is half opened or half closed.
	whole              bool // Only the last event is missing.
}

// Blocks returns those that the client has, or has some of. The caller must not change them.
func (r *Reply) Blocks() []Block { return r.blocks[:r.sent.blocks] }

// Length is the number of bytes of output that have been sent.
func (r *Reply) Length() int { return r.sent.length }

// Written is Length, with the output that has not been sent.
func (r *Reply) Written() int { return r.length }

// Pieces counts the deltas that had text.
func (r *Reply) Pieces() int { return r.pieces }

// Whole reports whether the client lacks only the last event.
func (r *Reply) Whole() bool { return r.sent.whole }

// CallSent reports whether the client has some of a tool call.
func (r *Reply) CallSent() bool { return r.sent.calls > 0 }

// Calling reports whether the reply's first call has begun since it was last sent.
func (r *Reply) Calling() bool { return r.calls > 0 && r.sent.calls == 0 }

// Obstacle says why nothing could follow what has been sent, or returns nil.
func (r *Reply) Obstacle() error {
	if r.sent.obstacle == nil && !r.sent.whole && (r.sent.framing || r.sent.finish != "") {
		return ErrFraming
	}
	return r.sent.obstacle
}

// Finished reports whether the reply has a reason for its end.
func (r *Reply) Finished() bool { return r.finish != "" }

// InCall reports whether the reply so far ends inside a call's arguments.
func (r *Reply) InCall() bool {
	b := r.last()
	return b != nil && r.obstacle == nil && b.Kind == Call && !b.Custom && len(b.Text) > 0 && !gjson.ValidBytes(b.Text)
}

// AfterCall reports whether the reply has a call, and does not end inside one.
func (r *Reply) AfterCall() bool { return r.calls > 0 && !r.InCall() }

// Clone returns a Reply that can be rewound and ended apart from this one.
func (r *Reply) Clone() Reply {
	clone := *r
	clone.blocks = slices.Clone(r.blocks)
	return clone
}

// Settled reports whether nothing more can be gained by withholding events.
func (r *Reply) Settled() bool { return r.whole || r.obstacle != nil }

// Fluent reports whether there is something new to show, and the stream could be taken on from its end.
func (r *Reply) Fluent() bool { return r.shown > r.sent.shown && !r.framing && r.finish == "" }

// Sent says that the client has every event so far.
func (r *Reply) Sent() {
	r.sent.state, r.sent.blocks = r.state, len(r.blocks)
	if n := len(r.blocks); n > 0 {
		r.sent.last = r.blocks[n-1]
	}
}

// Rewind forgets the events that were not sent.
func (r *Reply) Rewind() {
	// Objects that repeat the request or the output are long, and so are not checked until they are needed.
	broken := func(object string) bool { return object != "" && (object[0] != '{' || !gjson.Valid(object)) }
	if broken(r.sent.head) || slices.ContainsFunc(r.Blocks(), func(b Block) bool { return broken(b.done) }) {
		r.sent.obstacle = ErrUnread
	}
	clear(r.blocks[r.sent.blocks:])
	r.state, r.blocks = r.sent.state, r.blocks[:r.sent.blocks]
	if n := len(r.blocks); n > 0 {
		r.blocks[n-1] = r.sent.last
	}
}

// Note adds an event that the client gets as it is. It keeps no part of the event's memory.
func (r *Reply) Note(e *Event) {
	if r.head == "" {
		r.head = r.keep(e.head)
	}
	if e.Unread || r.head == "" && !e.Ping {
		r.obstacle = ErrUnread
	}
	r.sequence = max(r.sequence, e.sequence)
	if r.obstacle != nil {
		return
	}
	for i := range e.Deltas {
		r.add(&e.Deltas[i])
	}
	if last := r.last(); last != nil && e.part != "" {
		last.part = r.keep(e.part)
	} else if last != nil && e.closes {
		last.done, last.closed = r.keep(e.done), true
	}
	r.conclude(e)
	r.framing = (e.frames || r.framing) && !e.ready
	if e.Shows() {
		r.shown, r.framing = r.shown+1, false
	}
	r.whole = r.whole || r.finish != "" && (e.Usage != nil || !r.WantsUsage)
}

// Write appends the events that give the client e's deltas, and adds those to the reply.
// They must be of the last block or start a new one, unless the API is one of chunks.
// Finish and usage may be left for End.
func (r *Reply) Write(dst []byte, e *Event) ([]byte, error) {
	r.conclude(e)
	dst = dialectOf(r.API).write(dst, r, e)
	if e.Shows() {
		r.shown++
	}
	if r.size > maxReply && (r.API == prompt.Responses || r.API == prompt.Messages) { // Their events go by the blocks that are kept.
		return dst, ErrTooLong
	}
	return dst, nil
}

// End appends the events that close the stream. The reply finishes for this reason unless it has for another. Usage may be nil.
func (r *Reply) End(dst []byte, finish string, usage *Usage) []byte {
	if r.finish == "" {
		dst, _ = r.Write(dst, &Event{Finish: finish})
	}
	r.usage = usage
	dst = dialectOf(r.API).end(dst, r)
	r.whole = true
	return dst
}

// Sequence returns the number of a Responses stream's next event.
func (r *Reply) Sequence() int { return r.sent.sequence }

func (r *Reply) conclude(e *Event) {
	if e.Finish != "" {
		r.finish, r.stopString = strings.Clone(e.Finish), strings.Clone(e.StopString)
	}
}

func (r *Reply) last() *Block {
	if len(r.blocks) == 0 {
		return nil
	}
	return &r.blocks[len(r.blocks)-1]
}

// begins reports whether a delta is the first of its block.
func (r *Reply) begins(d *Delta) bool {
	last := r.last()
	return d.Starts || last == nil || last.closed || last.Kind != d.Kind && d.Kind != Call
}

func (r *Reply) add(d *Delta) {
	if r.begins(d) {
		if !r.fits(blockBytes) {
			return
		}
		r.blocks = append(r.blocks, Block{
			Kind: d.Kind, ID: r.keep(d.ID), Name: r.keep(d.Name), Namespace: r.keep(d.Namespace), Custom: d.Custom, call: d.Call, item: r.keep(d.item),
		})
		r.length += len(d.Name)
		if d.Kind == Call {
			r.calls++
		}
	}
	at := len(r.blocks) - 1
	for d.Kind == Call && at >= 0 && (r.blocks[at].Kind != Call || r.blocks[at].call != d.Call) { // Chunks may mix their calls.
		at--
	}
	if at < max(r.sent.blocks-1, 0) || !d.Starts && d.Name != "" && d.Name != r.blocks[at].Name {
		r.obstacle = ErrUnread
		return
	}
	b := &r.blocks[at]
	if b.spelling == "" {
		b.spelling = d.spelling
	} else if b.spelling != d.spelling && d.spelling != "" {
		r.obstacle = ErrUnread
	}
	if d.Text != "" && r.fits(len(d.Text)) {
		b.Text = append(b.Text, d.Text...)
		r.length, r.pieces = r.length+len(d.Text), r.pieces+1
	}
}

func (r *Reply) fits(size int) bool {
	r.size += size
	if r.size > maxReply {
		r.obstacle = ErrTooLong
	}
	return r.size <= maxReply
}

func (r *Reply) keep(text string) string {
	if text == "" || !r.fits(len(text)) {
		return ""
	}
	return strings.Clone(text)
}

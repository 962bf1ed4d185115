package main

import (
	"bufio"
	"errors"
	"iter"
	"os"
	"slices"
	"syscall"
	"unsafe"

	"github.com/stoker-llm/stoker/kv"
)

// A step is one batch of events from a worker, and the query that led to it, if any.
type step struct {
	worker kv.WorkerID
	answer uint64        // the sum of answerTerm over the query's true answer, or noQuery
	parent kv.EngineHash // of the stored blocks, unless they start the prompt
	// With noQuery, the prompt may begin with the parent.
	prompt []kv.LocalHash
	// The stored blocks are the last of the prompt.
	removed, stored []kv.EngineHash
}

const noQuery = ^uint64(0)

func answerTerm(worker kv.WorkerID, blocks int) uint64 {
	weight := uint64(worker+1) * 0x9e3779b97f4a7c15
	return (weight ^ weight>>29) * uint64(blocks)
}

// appendEvents appends the step's events as vLLM sends them: one for each
// removed block, and then one for the stored blocks.
func (s *step) appendEvents(dst []kv.Event) []kv.Event {
	source, base := kv.Source{Worker: s.worker}, len(dst)
	dst = slices.Grow(dst, len(s.removed))[:base+len(s.removed)]
	for i := range s.removed {
		e := &dst[base+i] // Filling it in place is quicker than appending.
		e.Source, e.Kind, e.Blocks, e.Hashes = source, kv.Removed, s.removed[i:i+1], nil
	}
	if held := len(s.prompt) - len(s.stored); len(s.stored) > 0 {
		dst = append(dst, kv.Event{Source: source, HasParent: held > 0, Parent: s.parent, Blocks: s.stored, Hashes: s.prompt[held:]})
	}
	return dst
}

// copyFrom makes s a copy of from, which puts the hashes in the processor's
// cache, as they are when just hashed or decoded.
func (s *step) copyFrom(from *step) {
	s.worker, s.answer, s.parent = from.worker, from.answer, from.parent
	s.prompt = append(s.prompt[:0], from.prompt...)
	s.removed = append(s.removed[:0], from.removed...)
	s.stored = append(s.stored[:0], from.stored...)
}

// A script is steps in a temporary file that both sides read. It is mapped, as
// so much on Go's heap would make collections rarer than they are in a router.
//
// The file is 64-bit words in the host's byte order. A step is its worker,
// answer and parent, the lengths of prompt, removed and stored, and those three.
type script struct {
	path   string
	mapped []byte
	steps  []step
	// blockOps counts queried, stored and removed blocks, and entries those left at the end.
	blockOps, entries int
}

const headerWords = 6

func newScript(steps iter.Seq[step]) (_ *script, err error) {
	file, err := os.CreateTemp("", "stoker-index-*")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	defer func() {
		if err != nil {
			os.Remove(file.Name())
		}
	}()

	sc, w, size := &script{path: file.Name()}, bufio.NewWriter(file), 0
	for s := range steps {
		header := []uint64{uint64(s.worker), s.answer, uint64(s.parent), uint64(len(s.prompt)), uint64(len(s.removed)), uint64(len(s.stored))}
		n, _ := w.Write(slices.Concat(cast[byte](header), cast[byte](s.prompt), cast[byte](s.removed), cast[byte](s.stored))) // Flush reports it.
		size += n
		sc.blockOps += len(s.stored) + len(s.removed)
		if s.answer != noQuery {
			sc.blockOps += len(s.prompt)
		}
		sc.entries += len(s.stored) - len(s.removed)
	}
	if err := w.Flush(); err != nil {
		return nil, err
	}
	sc.mapped, err = syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_READ, syscall.MAP_SHARED)
	if err != nil {
		return nil, err
	}

	words := cast[uint64](sc.mapped)
	take := func(n uint64) (taken []uint64) {
		taken, words = words[:n], words[n:]
		return taken
	}
	for len(words) > 0 {
		h := take(headerWords)
		sc.steps = append(sc.steps, step{
			kv.WorkerID(h[0]), h[1], kv.EngineHash(h[2]),
			cast[kv.LocalHash](take(h[3])), cast[kv.EngineHash](take(h[4])), cast[kv.EngineHash](take(h[5])),
		})
	}
	return sc, nil
}

func (sc *script) close() error { return errors.Join(syscall.Munmap(sc.mapped), os.Remove(sc.path)) }

func cast[To, From ~uint8 | ~uint64](s []From) []To {
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(From(0)))/int(unsafe.Sizeof(To(0))))
}

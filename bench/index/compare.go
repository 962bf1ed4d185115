package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/bench/internal/measure"
)

const (
	// These are multiples of the peer's throughput.
	throughputTarget = 4
	repliesTarget    = 2.5
	shuffledTarget   = 1.5

	heapLimit = 40 // bytes an entry
)

// A side is one index in a comparison, with its samples.
type side struct {
	name                  string
	play                  player
	rate, mean, p99, heap measure.Samples
}

// compare runs one workload on one fleet against both indexes, alternating.
func compare(w namedTrace, f fleet) (_ []measure.Row, err error) {
	sc, err := newScript(f.serve(w.requests))
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, sc.close()) }()
	p, err := startPeer(sc)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, p.stop()) }()

	ours, theirs := &side{name: "Stoker", play: sc.replay}, &side{name: "Dynamo", play: p.replay}
	for run := range 1 + measure.Runs {
		for _, s := range []*side{ours, theirs} {
			sample := s.sampleSpeed
			if run == 0 {
				sample = s.sampleHeap // This warms the side up, too.
			}
			if err := sample(sc); err != nil {
				return nil, fmt.Errorf("%s: %w", s.name, err)
			}
		}
	}

	name := f.describe(w)
	// The target is the ratio at which Stoker is just at the limit.
	heap := measure.Cost(name+": heap", "B/entry", ours.heap, theirs.heap, theirs.heap.Median()/heapLimit)
	throughput := measure.Rate(name+": throughput", "M block-ops/CPU-s", ours.rate, theirs.rate, f.target())
	if f.shuffled || f.replies {
		return []measure.Row{throughput, heap}, nil
	}
	return []measure.Row{
		throughput,
		measure.Cost(name+": query mean", "µs", ours.mean, theirs.mean, 1),
		measure.Cost(name+": query p99", "µs", ours.p99, theirs.p99, 1),
		heap,
	}, nil
}

func (f fleet) target() float64 {
	switch {
	case f.shuffled:
		return shuffledTarget
	case f.replies:
		return repliesTarget
	}
	return throughputTarget
}

func (f fleet) describe(w namedTrace) string {
	name := fmt.Sprintf("%s, %d workers, block %d", w.name, f.workers, f.blockSize)
	if f.shuffled {
		name += ", shuffled removals"
	}
	if f.replies {
		name += ", replies stored block by block"
	}
	return name
}

func (s *side) playChecked(m mode) (outcome, error) {
	out, err := s.play(m)
	if err == nil && out.Wrong > 0 {
		err = fmt.Errorf("%d of %d answers are wrong", out.Wrong, len(out.QueryNanos))
	}
	return out, err
}

func (s *side) sampleHeap(sc *script) error {
	out, err := s.playChecked(countHeap)
	s.heap = append(s.heap, out.HeapBytes/float64(sc.entries))
	return err
}

func (s *side) sampleSpeed(sc *script) error {
	idle, err := s.play(timeIdle)
	if err != nil {
		return err
	}
	out, err := s.playChecked(timeIndex)
	if err != nil {
		return err
	}
	s.rate = append(s.rate, 1e3*float64(sc.blockOps)/(out.CPUNanos-idle.CPUNanos))
	s.mean = append(s.mean, mean(out.QueryNanos)/1e3)
	s.p99 = append(s.p99, p99(out.QueryNanos)/1e3)
	return nil
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

func p99(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)*99/100] }

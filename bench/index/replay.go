package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/kv"
)

// A mode says what a replay is for.
type mode string

const (
	timeIndex mode = "index"
	// An idle replay does all but call the index. Its time is the harness's, and is taken off.
	timeIdle  mode = "idle"
	countHeap mode = "heap"
)

type outcome struct {
	CPUNanos   float64   `json:"cpu_ns"`
	QueryNanos []float64 `json:"query_ns"`
	Wrong      int       `json:"wrong"`
	HeapBytes  float64   `json:"heap_bytes"`
}

// A player replays one script against a new index each time.
type player func(mode) (outcome, error)

// replay is the player for Stoker's index.
func (sc *script) replay(m mode) (outcome, error) {
	out := outcome{QueryNanos: make([]float64, 0, len(sc.steps))}
	heap, x := measure.LiveHeap(), index.New(index.Config{})
	var s step
	var events []kv.Event
	var matches []index.Match

	cpu, epoch := measure.CPU(), time.Now()
	for i := range sc.steps {
		s.copyFrom(&sc.steps[i])
		if s.answer != noQuery {
			start := time.Since(epoch)
			if m != timeIdle {
				matches = x.Match(matches[:0], s.prompt)
			}
			out.QueryNanos = append(out.QueryNanos, float64(time.Since(epoch)-start))
			if m != timeIdle && answer(matches) != s.answer {
				out.Wrong++
			}
		}
		if events = s.appendEvents(events[:0]); m != timeIdle {
			x.Apply(events)
		}
	}
	out.CPUNanos = float64(measure.CPU() - cpu)
	if m == countHeap {
		out.HeapBytes = measure.LiveHeap() - heap
		runtime.KeepAlive(x)
	}
	return out, nil
}

func answer(matches []index.Match) (sum uint64) {
	for i := range matches {
		sum += answerTerm(matches[i].Worker, matches[i].Device)
	}
	return sum
}

// A peer is the process that replays a script against Dynamo's index.
type peer struct {
	cmd      *exec.Cmd
	requests io.WriteCloser
	replies  *json.Decoder
}

const peerProgram = ".cache/index-peer/release/index-peer"

func startPeer(sc *script) (*peer, error) {
	cmd := exec.Command(peerProgram, sc.path)
	cmd.Stderr = os.Stderr
	requests, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	replies, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("%w (bench/index/install.sh builds it)", err)
	}
	return &peer{cmd, requests, json.NewDecoder(bufio.NewReader(replies))}, nil
}

func (p *peer) replay(m mode) (out outcome, err error) {
	if _, err = fmt.Fprintln(p.requests, m); err == nil {
		err = p.replies.Decode(&out)
	}
	return out, err
}

func (p *peer) stop() error {
	p.requests.Close()
	return p.cmd.Wait()
}

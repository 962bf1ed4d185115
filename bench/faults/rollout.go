package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	// rolloutGrace is far shorter than a stream.
	rolloutGrace = 200 * time.Millisecond
	// rolloutStep is a little longer than a usual stream. A long one then meets up to three
	// restarts, and is not taken for a request that kills engines, as it would be at four.
	rolloutStep = 3 * time.Second
)

// A rollout restarts every engine in turn, again and again, under agents' traffic
// through two routers with default flags. Every stream must equal an undisturbed engine's.
type rollout struct {
	site
	seed             uint64
	streams, clients int
	viaAgents        bool
	// More than movedShare of each API's streams must move, or the run has shown too little.
	movedShare float64

	*rig
	violations
	total, lost, wrong atomic.Int64
	ended              [len(apis)]atomic.Int64
	restarts           [len(stops)]int
}

// stops lists the ways to end an engine, and its agent with it.
var stops = [...]struct {
	name   string
	drain  bool
	signal os.Signal
}{{"a drain", true, os.Kill}, {"SIGTERM", false, syscall.SIGTERM}, {"SIGKILL", false, os.Kill}}

func (r *rollout) run(ctx context.Context) ([]measure.Row, error) {
	oracle, err := mock.Start(mock.Config{NoDelay: true, NoEvents: true})
	if err != nil {
		return nil, err
	}
	defer oracle.Close()
	name := "rollout"
	if r.viaAgents {
		name = "rollout-agents"
	}
	r.rig, err = r.start(ctx, layout{
		name: name, engines: 4, routers: 2, agents: r.viaAgents,
		engineFlags: "--speedup 1.3 --coalesce 50ms --linger 1500ms", agentFlags: fmt.Sprint("--shutdown-grace ", rolloutGrace),
	})
	if err != nil {
		return nil, err
	}
	defer r.close()

	load, stop := context.WithCancel(ctx)
	defer stop()
	var clients sync.WaitGroup
	agents := &traffic{oracle: oracle}
	for i := range uint64(r.clients) {
		clients.Go(func() { agents.play(ctx, load, rand.New(rand.NewPCG(r.seed, i)), r.routers, r.note) })
	}
	rollErr := r.roll(ctx)
	stop()
	clients.Wait()
	metrics, err := r.census(ctx)
	movedByAPI, logErr := r.countMoved()

	rows := []measure.Row{figure(name+": streams", "", r.total.Load()), figure(name+": lost", "", r.lost.Load()), figure(name+": wrong", "", r.wrong.Load())}
	for i, way := range stops {
		rows = append(rows, figure(name+": restarts by "+way.name, "", r.restarts[i]))
	}
	for i, api := range apis {
		ended, moved := r.ended[i].Load(), movedByAPI[api.name]
		rows = append(rows, figure(name+": "+api.name+" streams", "", ended), figure(name+": "+api.name+" streams that moved", "", moved))
		if float64(moved) <= r.movedShare*float64(ended) {
			r.report(fmt.Errorf("only %d of %d %s streams moved", moved, ended, api.name))
		}
	}
	for _, metric := range []string{"stoker_retries_total", "stoker_migrations_total"} {
		rows = append(rows, figure(name+": "+metric, "", metrics[metric]))
	}
	return rows, errors.Join(rollErr, err, logErr, r.joined())
}

func (r *rollout) note(api int, err error) {
	r.total.Add(1)
	r.ended[api].Add(1)
	r.report(err)
	switch {
	case errors.Is(err, errLost):
		r.lost.Add(1)
	case err != nil:
		r.wrong.Add(1)
	}
}

// continuation matches a router's note that it has moved a stream. A request's id starts with its API's name.
var continuation = regexp.MustCompile(`msg="continuing a stream[^"]*" request_id=((\w+)-\w+)`)

// countMoved returns how many streams of each API have moved, by the routers' logs.
func (r *rollout) countMoved() (map[string]int64, error) {
	moved, seen := map[string]int64{}, map[string]bool{}
	for _, router := range r.routers {
		log, err := os.ReadFile(router.logPath())
		if err != nil {
			return nil, err
		}
		for _, match := range continuation.FindAllStringSubmatch(string(log), -1) {
			if id, api := match[1], match[2]; !seen[id] {
				seen[id] = true
				moved[api]++
			}
		}
	}
	return moved, nil
}

// roll goes on until enough streams have ended and every engine has been restarted.
func (r *rollout) roll(ctx context.Context) error {
	for n, last := 0, time.Now(); n < len(r.engines) || r.total.Load() < int64(r.streams); n++ {
		if !pause(ctx, rolloutStep-time.Since(last)) {
			return ctx.Err()
		}
		last = time.Now()
		engine, way := r.engines[n%len(r.engines)], n%len(stops)
		if err := r.replace(ctx, engine, stops[way].drain, stops[way].signal); err != nil {
			return fmt.Errorf("restarting %s by %s: %w", engine.name, stops[way].name, err)
		}
		r.restarts[way]++
	}
	return nil
}

// replace ends an engine and its agent, starts them again, and waits until the routers have the engine ready.
func (r *rollout) replace(ctx context.Context, engine *process, drain bool, signal os.Signal) error {
	switch {
	case drain && r.viaAgents:
		engine.agent.stop(syscall.SIGTERM)
	case drain:
		if err := r.remove(ctx, engine, rolloutGrace); err != nil {
			return err
		}
		pause(ctx, rolloutGrace)
	case r.viaAgents:
		engine.agent.signal(signal)
	}
	engine.stop(signal)
	if r.viaAgents {
		<-engine.agent.exited
	}
	if err := engine.start(); err != nil {
		return err
	}
	err := engine.awaitHealth(ctx)
	if err == nil && r.viaAgents {
		err = engine.agent.start()
	} else if err == nil && drain {
		err = r.add(ctx, engine)
	}
	if err != nil {
		return err
	}
	return r.awaitReady(ctx, engine)
}

// Command index measures Stoker's index beside Dynamo's, and how its cost grows.
// docs/reference/performance.md describes the method.
package main

import (
	"flag"
	"fmt"
	"log"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

type namedTrace struct {
	name     string
	requests workload.Trace
}

// A job measures some rows.
type job struct {
	name string
	run  func() ([]measure.Row, error)
}

var fleets = []fleet{
	{workers: 16, blockSize: 16},
	{workers: 128, blockSize: 16},
	{workers: 16, blockSize: 64},
	{workers: 128, blockSize: 64},
	{workers: 16, blockSize: 16, shuffled: true},
	{workers: 128, blockSize: 64, shuffled: true},
	{workers: 128, blockSize: 64, replies: true},
}

func main() {
	traces := flag.String("traces", "", "a `folder` of traces in Mooncake's format, named *.jsonl; without it, workloads are generated")
	only := flag.String("run", "", "run only the measurements whose names match this `regexp`")
	flag.Parse()
	log.SetFlags(0)
	if err := run(*traces, *only); err != nil {
		log.Fatal(err)
	}
}

func run(traces, only string) error {
	wanted, err := regexp.Compile(only)
	if err != nil {
		return err
	}
	workloads, err := load(traces)
	if err != nil {
		return err
	}
	var jobs []job
	for _, w := range workloads {
		for _, f := range fleets {
			jobs = append(jobs, job{f.describe(w), func() ([]measure.Row, error) { return compare(w, f) }})
		}
	}
	var rows []measure.Row
	for _, j := range append(jobs, growthJobs...) {
		if !wanted.MatchString(j.name) {
			continue
		}
		log.Print(j.name)
		more, err := j.run()
		if err != nil {
			return fmt.Errorf("%s: %w", j.name, err)
		}
		rows = append(rows, more...)
	}
	return measure.Report("index", rows)
}

func load(dir string) (workloads []namedTrace, err error) {
	if dir == "" {
		for _, name := range []string{"chat", "agents"} {
			requests, err := workload.Generate(name, workload.Params{Requests: 8000, Seed: 1})
			if err != nil {
				return nil, err
			}
			workloads = append(workloads, namedTrace{"generated " + name, requests})
		}
		return workloads, nil
	}
	paths, _ := filepath.Glob(filepath.Join(dir, "*.jsonl")) // A bad pattern matches nothing.
	if len(paths) == 0 {
		return nil, fmt.Errorf("no *.jsonl in %s", dir)
	}
	for _, path := range paths {
		requests, err := workload.Open(path)
		if err != nil {
			return nil, err
		}
		workloads = append(workloads, namedTrace{strings.TrimSuffix(filepath.Base(path), ".jsonl"), requests})
	}
	return workloads, nil
}

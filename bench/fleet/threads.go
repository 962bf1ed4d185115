package main

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
)

const (
	// The extrapolation is to a machine with this many cores, which should follow ranksTarget ranks.
	machineCores = 4
	ranksTarget  = 10000
	// samplePeriod is that of Go's CPU profiler.
	samplePeriod = 10 * time.Millisecond
)

// A part is the work whose stacks have a function that contains one of in, and none that contains one of out.
type part struct {
	name    string
	in, out []string
	// serial says that only one thread at a time can do it.
	serial bool
}

var (
	lanes      = part{name: "the lanes' threads together", in: []string{"roster.(*Service).startLanes.func1"}}
	rosterLock = part{name: "under the roster's lock", in: []string{"roster.(*Service).alone"}, serial: true}

	parts = []part{
		{name: "the bus's reader", in: []string{"(*Conn).readLoop"}, serial: true},
		{name: "the thread that deals reports", in: []string{"(*Conn).waitForMsgs"}, serial: true},
		lanes,
		{name: "under the fleet's lock", in: []string{"fleet.(*Worker).apply", "fleet.(*Worker).Status"}, serial: true},
		{name: "under the index's write lock", in: []string{"index.(*cache).place", "index.(*cache).publishDirty"}, serial: true},
		rosterLock,
		{
			name: "under the router's lock", serial: true,
			in:  []string{"route.(*Worker).", "route.(*Router)."},
			out: []string{"route.(*space).applyAs", "route.(*Worker).Digest"},
		},
	}
)

// A stack is the functions that the profiler found running, and how many times.
type stack struct {
	functions string
	samples   float64
}

func (p part) samples(stacks []stack) (n float64) {
	for _, s := range stacks {
		has := func(function string) bool { return strings.Contains(s.functions, function) }
		if slices.ContainsFunc(p.in, has) && !slices.ContainsFunc(p.out, has) {
			n += s.samples
		}
	}
	return n
}

func readStacks(profile string) (stacks []stack, err error) {
	pprof := exec.Command("go", "tool", "pprof", "-traces", "-unit=ms", profile)
	pprof.Stderr = os.Stderr
	text, err := pprof.Output()
	if err != nil {
		return nil, fmt.Errorf("go tool pprof: %w", err)
	}
	for _, trace := range strings.Split(string(text), "-+-")[1:] {
		fields := strings.Fields(trace)
		if len(fields) < 2 { // The rule that ends the list.
			continue
		}
		spent, err := time.ParseDuration(fields[1])
		if err != nil {
			return nil, fmt.Errorf("go tool pprof: %w", err)
		}
		stacks = append(stacks, stack{trace, float64(spent / samplePeriod)})
	}
	return stacks, nil
}

// checkParts fails if the program lacks a function that a part names, which would make the part look free.
func checkParts() error {
	path, err := os.Executable()
	if err != nil {
		return err
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	for _, p := range parts {
		for _, function := range slices.Concat(p.in, p.out) {
			// The list above is one occurrence, and the program's table of functions is another.
			if strings.Count(string(program), function) < 2 {
				return fmt.Errorf("the router has no function %s, by which %s is measured", function, p.name)
			}
		}
	}
	return nil
}

// extrapolate divides the cores that following some ranks took among the parts, by a profile of that
// time. It then finds the number of ranks at which the machine, or the first serial part, would be full.
func extrapolate(profile string, ranks int, cores float64) (rows []measure.Row, err error) {
	stacks, err := readStacks(profile)
	if err != nil {
		return nil, err
	}
	all := part{in: []string{""}}.samples(stacks)
	if lanes.samples(stacks) == 0 {
		return nil, fmt.Errorf("the profile has %.0f samples, and none of %s", all, lanes.name)
	}
	// The roster's lock stops every lane, so it adds to each serial part, and idles all cores but one.
	stopped := rosterLock.samples(stacks)
	busiest := (all + (machineCores-1)*stopped) / machineCores
	for _, p := range parts {
		n := p.samples(stacks)
		rows = append(rows, measure.Alone("CPU, "+p.name, "cores", measure.Samples{cores * n / all}))
		if n += stopped; p.serial {
			busiest = max(busiest, n+2*math.Sqrt(n)) // Two standard errors, since the samples are few.
		}
	}
	most := measure.Samples{float64(ranks) / (cores * busiest / all)}
	name := fmt.Sprintf("ranks that %d cores could follow, by extrapolation", machineCores)
	return append(rows, measure.Rate(name, "ranks", most, measure.Samples{ranksTarget}, 1)), nil
}

package workload

import (
	"errors"
	"fmt"
	"path/filepath"
)

// Flags are the command-line flags that choose a trace. Embed them in a command.
type Flags struct {
	Trace      string  `placeholder:"FILE" help:"A recording, or a trace in CSV or in the JSON lines of Mooncake, Bailian or aiperf. It may be gzipped, and - is standard input."`
	TraceModel string  `placeholder:"NAME" help:"Use only this model's requests of a trace that has several, or all to take them for one."`
	Workload   string  `placeholder:"NAME" help:"Generated workload, in place of --trace: chat, agents, rag, hot-prefix, no-reuse, or daily, which is an hour of agents whose load rises and falls."`
	Requests   int     `placeholder:"N" help:"Use only the first N requests of a trace, or generate N (2000)."`
	Rate       float64 `placeholder:"N" help:"Requests a second of a generated workload."`
	Scale      float64 `placeholder:"X" help:"Multiply the lengths of a generated workload."`
	Speedup    float64 `default:"1" help:"Make requests arrive this many times faster."`
	Shape      string  `placeholder:"NAME" help:"Bend the arrivals so that the load rises and falls: daily or bursty."`
	Seed       uint64  `default:"1" help:"Seed for everything that is random."`
}

// Name returns the workload, or the file without its folder.
func (f *Flags) Name() string { return filepath.Base(f.Trace + f.Workload) }

// Load returns the trace that the flags describe, already sped up. Of several models it takes the likely one, unless a flag names another.
func (f *Flags) Load(likely string) (s Source, err error) {
	switch {
	case (f.Trace == "") == (f.Workload == ""):
		return s, errors.New("give either --trace FILE or --workload NAME")
	case !(f.Speedup > 0):
		return s, fmt.Errorf("--speedup must be above 0, not %v", f.Speedup)
	case f.Requests < 0:
		return s, fmt.Errorf("--requests must be above 0, not %d", f.Requests)
	case f.Shape != "" && Shapes[f.Shape] == nil:
		return s, fmt.Errorf("unknown --shape %q: use daily or bursty", f.Shape)
	case f.Workload != "" && f.TraceModel != "":
		return s, errors.New("--trace-model is for --trace")
	case f.Workload != "":
		s.Requests, err = Generate(f.Workload, Params{Requests: f.Requests, Rate: f.Rate, Scale: f.Scale, Seed: f.Seed})
	case f.Rate != 0 || f.Scale != 0:
		return s, errors.New("--rate and --scale are for --workload; use --speedup with --trace")
	default:
		s, err = open(f.Trace, choice{model: f.TraceModel, likely: likely, first: f.Requests})
	}
	if err != nil {
		return s, err
	}
	if f.Requests > 0 {
		s.Requests = s.Requests[:min(f.Requests, len(s.Requests))]
	}
	if f.Shape != "" {
		s.Requests = s.Requests.Bent(Shapes[f.Shape])
	}
	s.Requests = s.Requests.Faster(f.Speedup)
	return s, nil
}

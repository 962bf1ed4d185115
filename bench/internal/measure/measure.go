// Package measure collects benchmark samples, and prints and saves them in one form.
package measure

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"text/tabwriter"
	"time"
)

// Runs is how many times each side of a comparison runs, alternating.
const Runs = 5

// Samples holds one figure for each run.
type Samples []float64

// Median returns the middle sample, or 0 when there is none.
func (s Samples) Median() float64 {
	if len(s) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

// Spread returns the distance from the least sample to the greatest, as a share of the median.
func (s Samples) Spread() float64 {
	if s.Median() == 0 {
		return 0
	}
	return (slices.Max(s) - slices.Min(s)) / s.Median()
}

// A Row is one result. A ratio above 1 means that Stoker is ahead, and Target
// is the ratio asked for. A row with no peer has neither.
type Row struct {
	Name       string  `json:"name"`
	Unit       string  `json:"unit"`
	Ours       float64 `json:"ours"`
	Peer       float64 `json:"peer"`
	Ratio      float64 `json:"ratio"`
	Target     float64 `json:"target"`
	OursSpread float64 `json:"ours_spread"`
	PeerSpread float64 `json:"peer_spread"`
}

// Alone makes a row that is compared with nothing.
func Alone(name, unit string, ours Samples) Row {
	return Row{Name: name, Unit: unit, Ours: ours.Median(), OursSpread: ours.Spread()}
}

// Rate makes a row in which more is better.
func Rate(name, unit string, ours, peer Samples, target float64) Row {
	row := Alone(name, unit, ours)
	row.Peer, row.PeerSpread, row.Target = peer.Median(), peer.Spread(), target
	if row.Peer != 0 {
		row.Ratio = row.Ours / row.Peer
	}
	return row
}

// Cost makes a row in which less is better. For a fixed limit, pass it as the peer's only sample.
func Cost(name, unit string, ours, peer Samples, target float64) Row {
	row := Rate(name, unit, ours, peer, target)
	if row.Ratio != 0 {
		row.Ratio = 1 / row.Ratio
	}
	return row
}

// Report prints the rows and writes them to bench/out/PART.json.
func Report(part string, rows []Row) error {
	if err := writeTable(os.Stdout, rows); err != nil {
		return err
	}
	data, err := json.MarshalIndent(map[string][]Row{"rows": rows}, "", "  ")
	if err != nil {
		return err
	}
	dir := filepath.Join("bench", "out")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, part+".json"), append(data, '\n'), 0o644)
}

func writeTable(w io.Writer, rows []Row) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "name\tunit\tours (spread)\tpeer (spread)\tratio\ttarget\t")
	for _, row := range rows {
		fmt.Fprintf(table, "%s\t%s\t%.4g (%.0f%%)\t", row.Name, row.Unit, row.Ours, 100*row.OursSpread)
		switch {
		case row.Peer == 0:
			fmt.Fprintln(table, "\t\t\t")
		case row.Target == 0:
			fmt.Fprintf(table, "%.4g (%.0f%%)\t%.2f\t\t\n", row.Peer, 100*row.PeerSpread, row.Ratio)
		default:
			verdict := "met"
			if row.Ratio < row.Target {
				verdict = "MISSED"
			}
			fmt.Fprintf(table, "%.4g (%.0f%%)\t%.2f\t%.3g\t%s\n", row.Peer, 100*row.PeerSpread, row.Ratio, row.Target, verdict)
		}
	}
	return table.Flush()
}

// CPU returns the user and system time that this process has used, on all its threads.
func CPU() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It fails only for a bad argument.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// LiveHeap returns the bytes that this process's heap holds once its garbage is collected.
func LiveHeap() float64 {
	runtime.GC()
	runtime.GC() // What a sync.Pool holds takes two.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

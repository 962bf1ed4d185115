// Command store measures the store's host tier beside a memory copy, its disk tier beside fio
// and beside one file a block, and what a million blocks cost to reopen and to keep track of.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"

	"github.com/stoker-llm/stoker/bench/internal/measure"
)

// A part measures some rows, with its files in an empty folder.
type part struct {
	name    string
	measure func(dir string) ([]measure.Row, error)
}

var parts = []part{
	{"host", measureHost},
	{"disk", measureDisk},
	{"reopen", measureReopen},
}

func main() {
	flag.String("traces", "", "unused: this part replays no trace")
	dir := flag.String("dir", "bench/out", "a folder on the file system to measure")
	only := flag.String("run", "", "measure only the parts that match this regular expression")
	flag.Parse()
	if err := run(*dir, *only); err != nil {
		fmt.Fprintln(os.Stderr, "bench/store:", err)
		os.Exit(1)
	}
}

func run(dir, only string) error {
	wanted, err := regexp.Compile(only)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	var rows []measure.Row
	for _, p := range parts {
		if !wanted.MatchString(p.name) {
			continue
		}
		scratch, err := os.MkdirTemp(dir, "store")
		if err != nil {
			return err
		}
		more, err := p.measure(scratch)
		os.RemoveAll(scratch)
		if err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
		rows = append(rows, more...)
	}
	return measure.Report("store", rows)
}

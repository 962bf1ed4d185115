// Command transfer measures the CPU time and the bandwidth of a fetch between two stores, beside
// a plain TCP copy, Mooncake Store and LMCache's peer-to-peer read. Each side moves 256 MiB of
// new blocks a round over loopback, from one process's memory to another's, and checks every byte.
package main

import (
	"crypto/rand"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
)

const (
	largeBlock, smallBlock = 2 << 20, 256 << 10
	// warmUps are rounds that do not count. After two, each side has touched all of its memory.
	warmUps = 2
	// A fetch of large blocks may cost this share of Mooncake's CPU, and must reach this share of a plain copy's bandwidth.
	cpuTarget, bandwidthTarget = 0.7, 0.8
)

var (
	rounds = flag.Int("rounds", 3*measure.Runs, "rounds that count, for each side and size of block")
	skip   = flag.String("skip", "", "sides to leave out, among tls, plain, mooncake and lmcache")
)

func main() {
	flag.String("traces", "", "unused: this part replays no trace")
	flag.Parse()
	routers.Main(run)
}

func run() error {
	if err := os.MkdirAll(filepath.Join("bench", "out"), 0o755); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "transfer")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	secret := filepath.Join(dir, "secret")
	if err := os.WriteFile(secret, []byte(rand.Text()+"\n"), 0o600); err != nil {
		return err
	}
	sides := slices.DeleteFunc([]*side{
		{name: "stoker", venv: "py", command: []string{"stoker_fetch.py", dir, "26000", "--peer-secret-file", secret}},
		{name: "plain", venv: "py", command: []string{"plain_copy.py"}},
		{name: "mooncake", venv: "peer-mooncake", command: []string{"mooncake_get.py"}},
		{name: "tls", venv: "py", command: []string{"stoker_fetch.py", dir, "26002", "--peer-secret-file", secret, "--peer-tls"}},
		{name: "lmcache", venv: "peer-lmcache", command: []string{"lmcache_read.py"}},
	}, func(s *side) bool { return slices.Contains(strings.Split(*skip, ","), s.name) })
	for _, s := range sides {
		if err := s.start(); err != nil {
			return err
		}
		defer s.stop()
	}
	var rows []measure.Row
	for i, blockBytes := range []int{largeBlock, smallBlock} {
		cpu, bandwidth, err := alternate(sides, blockBytes, i*(warmUps+*rounds))
		if err != nil {
			return err
		}
		rows = append(rows, compare(blockBytes, cpu, bandwidth)...)
	}
	return measure.Report("transfer", rows)
}

// alternate lets the sides take turns, and returns each one's CPU seconds a gigabyte and gigabytes a second.
func alternate(sides []*side, blockBytes, firstRound int) (cpu, bandwidth map[string]measure.Samples, err error) {
	cpu, bandwidth = map[string]measure.Samples{}, map[string]measure.Samples{}
	for round := range warmUps + *rounds {
		for _, s := range sides {
			m, err := s.move(blockBytes, firstRound+round)
			if err != nil {
				return nil, nil, err
			}
			if gigabytes := m.Bytes / 1e9; round >= warmUps {
				cpu[s.name] = append(cpu[s.name], m.CPU/gigabytes)
				bandwidth[s.name] = append(bandwidth[s.name], gigabytes/m.Seconds)
			}
		}
	}
	return cpu, bandwidth, nil
}

func compare(blockBytes int, cpu, bandwidth map[string]measure.Samples) (rows []measure.Row) {
	for _, c := range []struct {
		ours, peer, name           string
		cpuTarget, bandwidthTarget float64
	}{
		{"stoker", "plain", "beside a plain TCP copy", 0, bandwidthTarget},
		{"stoker", "mooncake", "beside Mooncake Store", 1 / cpuTarget, 0},
		{"stoker", "lmcache", "beside LMCache", 0, 0},
		{"tls", "stoker", "with TLS, beside one without", 0, 0},
	} {
		if cpu[c.ours] == nil || cpu[c.peer] == nil {
			continue
		}
		if blockBytes != largeBlock {
			c.cpuTarget, c.bandwidthTarget = 0, 0
		}
		name := fmt.Sprintf("a fetch of %s blocks, %s", humanize.IBytes(uint64(blockBytes)), c.name)
		rows = append(rows,
			measure.Cost(name, "CPU s/GB", cpu[c.ours], cpu[c.peer], c.cpuTarget),
			measure.Rate(name, "GB/s", bandwidth[c.ours], bandwidth[c.peer], c.bandwidthTarget))
	}
	return rows
}

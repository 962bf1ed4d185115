package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/bench/internal/measure"
)

// measureHost runs host.py against bin/stoker. The target is set against a plain
// copy of the same blocks. One bulk copy is shown too: it is large enough for
// the C library to bypass the CPU's caches, which no copy of one page is.
func measureHost(dir string) ([]measure.Row, error) {
	socket := filepath.Join(dir, "socket")
	daemon := exec.Command("bin/stoker", "store", "--socket", socket, "--admin", "127.0.0.1:0", "--host-size", "1GiB", "--eviction", "lru")
	if err := daemon.Start(); err != nil {
		return nil, err
	}
	defer func() { _, _ = daemon.Process.Kill(), daemon.Wait() }()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(socket); err == nil {
			break
		} else if time.Now().After(deadline) {
			return nil, fmt.Errorf("the store did not start: %w", err)
		}
	}

	client := exec.Command(".cache/py/bin/python", "bench/store/host.py", socket, strconv.Itoa(3*measure.Runs))
	client.Env, client.Stderr = append(os.Environ(), "PYTHONPATH=python"), os.Stderr
	out, err := client.Output()
	if err != nil {
		return nil, err
	}
	var sizes []struct {
		Bytes                  uint64
		Copy, Bulk, Save, Load measure.Samples
	}
	if err := json.Unmarshal(out, &sizes); err != nil {
		return nil, err
	}
	var rows []measure.Row
	for _, s := range sizes {
		name := "host tier from Python, " + humanize.IBytes(s.Bytes)
		rows = append(rows,
			measure.Rate(name+": save, beside memcpy", "GB/s", s.Save, s.Copy, 0.8),
			measure.Rate(name+": load, beside memcpy", "GB/s", s.Load, s.Copy, 0.8),
			measure.Rate(name+": save, beside one 256 MiB memcpy", "GB/s", s.Save, s.Bulk, 0),
			measure.Rate(name+": load, beside one 256 MiB memcpy", "GB/s", s.Load, s.Bulk, 0))
	}
	return rows, nil
}

package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/util/freeport"
)

// replay sends a trace through real processes, and returns the router's account of it.
func replay(path string, cache int) (*misses.Summary, error) {
	mock := stoker("mock", "--listen", "127.0.0.1:0", "--count", workers, "--block-size", blockSize, "--cache-tokens", cache,
		"--speedup", *engineSpeedup, "--coalesce", "200ms")
	urls, err := mock.StdoutPipe()
	if err == nil {
		err = mock.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("%w; make build writes it", err)
	}
	defer end(mock)
	front, adminAddress, err := freeAddresses()
	if err != nil {
		return nil, err
	}
	args := []any{"serve", "--listen", front, "--admin", adminAddress}
	for lines, n := bufio.NewScanner(urls), 0; n < workers && lines.Scan(); n++ {
		args = append(args, "--worker", lines.Text())
	}
	serve := stoker(args...)
	if err := serve.Start(); err != nil {
		return nil, err
	}
	defer end(serve)
	if err := awaitWorkers(adminAddress); err != nil {
		return nil, err
	}
	bench := stoker("bench", "--url", front, "--trace", path, "--engine-speedup", *engineSpeedup)
	bench.Stdout = os.Stderr
	if bench.Run() != nil {
		return nil, errors.New("the replay failed")
	}
	summary := new(misses.Summary)
	return summary, get(adminAddress, "/misses", summary)
}

func stoker(args ...any) *exec.Cmd {
	cmd := exec.Command("bin/stoker", "--log-level", "warn")
	for _, arg := range args {
		cmd.Args = append(cmd.Args, fmt.Sprint(arg))
	}
	cmd.Stderr = os.Stderr
	return cmd
}

func end(cmd *exec.Cmd) {
	_ = cmd.Process.Kill() // It may have ended already, and then it has said why.
	_ = cmd.Wait()
}

func freeAddresses() (first, second string, err error) {
	for _, address := range []*string{&first, &second} {
		port, err := freeport.Reserve()
		if err != nil {
			return "", "", err
		}
		*address = "127.0.0.1:" + port
	}
	return first, second, nil
}

func awaitWorkers(adminAddress string) error {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		var list struct{ Workers []admin.Worker }
		if get(adminAddress, "/workers", &list) == nil && len(list.Workers) == workers &&
			!slices.ContainsFunc(list.Workers, func(w admin.Worker) bool { return w.State != health.Ready }) {
			return nil
		}
	}
	return errors.New("the router's workers did not get ready")
}

func get(address, path string, result any) error {
	resp, err := http.Get("http://" + address + path)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return json.NewDecoder(resp.Body).Decode(result)
}

// Package routers runs Stoker and its peers as processes, for benchmarks on Linux.
package routers

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stoker-llm/stoker/internal/util/freeport"
)

// Main runs a benchmark in a network namespace that has only loopback, since
// some peers listen on every interface. It starts this program again to do so.
func Main(run func() error) {
	const inside = "BENCH_IN_NAMESPACE"
	err := errors.New("this benchmark needs unshare and ip")
	if addresses := strings.Fields(os.Getenv(bareVariable)); len(addresses) > 1 {
		err = relayBare(addresses[0], addresses[1:])
	} else if os.Getenv(inside) != "" {
		err = run()
	} else if unshare, lookErr := exec.LookPath("unshare"); lookErr == nil {
		args := []string{"unshare", "--net", "--map-root-user", "sh", "-c", `ip link set lo up && exec "$@"`, "sh"}
		err = syscall.Exec(unshare, append(args, os.Args...), append(os.Environ(), inside+"=1"))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// A Process is a child whose output goes to bench/out/NAME.log.
type Process struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// Spawn starts a command, with these further variables.
func Spawn(name string, env []string, command ...string) (*Process, error) {
	p := &Process{cmd: exec.Command(command[0], command[1:]...), log: filepath.Join("bench", "out", name+".log"), exited: make(chan struct{})}
	if err := os.MkdirAll(filepath.Dir(p.log), 0o755); err != nil {
		return nil, err
	}
	log, err := os.Create(p.log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p.cmd.Env = append(append(os.Environ(), "HF_HUB_OFFLINE=1", "PYTHONDONTWRITEBYTECODE="), env...)
	p.cmd.Stdout, p.cmd.Stderr = log, log
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = p.cmd.Wait() // Its log says why it ended.
		close(p.exited)
	}()
	return p, nil
}

// Kill ends the process.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It may have ended already.
	<-p.exited
}

// CPU returns the user and system time of all the process's threads.
func (p *Process) CPU() time.Duration {
	var used unix.Timespec
	if err := unix.ClockGettime(int32(^p.cmd.Process.Pid<<3|2), &used); err != nil { // Linux's id for a process's CPU clock.
		panic(fmt.Sprintf("reading the CPU time of %s: %v; see %s", p.cmd.Path, err, p.log))
	}
	return time.Duration(used.Nano())
}

// RSS returns the process's resident memory in bytes.
func (p *Process) RSS() float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.cmd.Process.Pid))
	if err != nil {
		panic(fmt.Sprintf("reading the memory of %s: %v; see %s", p.cmd.Path, err, p.log))
	}
	pages, _ := strconv.Atoi(string(bytes.Fields(text)[1]))
	return float64(pages * os.Getpagesize())
}

// FreePort returns a port of loopback that no other socket will get.
func FreePort() string {
	port, err := freeport.Reserve()
	if err != nil {
		panic(err)
	}
	return port
}

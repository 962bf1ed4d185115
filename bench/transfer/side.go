package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
)

// environment keeps the peers to TCP on loopback, with their usage reports off.
var environment = []string{
	"PYTHONPATH=python", "PYTHONDONTWRITEBYTECODE=", "MC_FORCE_TCP=1", "MC_TCP_BIND_ADDRESS=127.0.0.1",
	"LMCACHE_TRACK_USAGE=false", "DO_NOT_TRACK=1", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo",
}

// A side is one way to move blocks: a script that follows rounds.py, with the processes that it starts.
type side struct {
	name    string
	venv    string // A folder of .cache.
	command []string

	cmd      *exec.Cmd
	requests io.WriteCloser
	replies  *os.File
}

// A move is what one round cost. CPU is the seconds of all the side's processes.
type move struct {
	Bytes, Seconds, CPU float64
}

func (s *side) log() string { return filepath.Join("bench", "out", "transfer-"+s.name+".log") }

// start does not wait for the side. It gets a PID namespace, so that its processes end when its script does.
func (s *side) start() error {
	log, err := os.Create(s.log())
	if err != nil {
		return err
	}
	defer log.Close()
	replies, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer writer.Close()
	python, script := filepath.Join(".cache", s.venv, "bin", "python"), filepath.Join("bench", "transfer", s.command[0])
	s.cmd = exec.Command("unshare", append([]string{"--pid", "--kill-child", "--mount-proc", python, script}, s.command[1:]...)...)
	s.cmd.Env, s.cmd.Stdout, s.cmd.Stderr = append(os.Environ(), environment...), log, log
	s.cmd.ExtraFiles, s.replies = []*os.File{writer}, replies
	s.requests, err = s.cmd.StdinPipe()
	if err != nil {
		return err
	}
	return s.cmd.Start()
}

func (s *side) stop() {
	_, _ = s.cmd.Process.Kill(), s.cmd.Wait() // It may have ended already.
	s.replies.Close()
}

// move has the side move and check the blocks of one round.
func (s *side) move(blockBytes, round int) (m move, err error) {
	if _, err = fmt.Fprintln(s.requests, blockBytes, round); err == nil {
		err = json.NewDecoder(s.replies).Decode(&m)
	}
	if err != nil {
		return m, fmt.Errorf("%s failed in round %d (%w); see %s", s.name, round, err, s.log())
	}
	return m, nil
}

// Package storetest gives tests a real store, on a real socket and disk.
package storetest

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/peer"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

// HostBlocks is how many blocks the host tier holds. The disk holds more.
const HostBlocks = 256

// A Server is a store that lasts until the test ends.
type Server struct {
	*store.Store
	// Socket stays the same across Stop and Start.
	Socket string
	// Node is nil unless the store has peers.
	Node  *peer.Node
	t     testing.TB
	dir   string
	peers *peer.Config
	stop  func()
}

func (s *Server) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// Start starts an empty store, which writes every block to its disk if it has one.
func Start(t testing.TB, withDisk bool) *Server { return start(t, withDisk, nil) }

// StartWithPeers starts an empty store that has peers and no disk. Stop closes its port for good.
func StartWithPeers(t testing.TB, peers peer.Config) *Server { return start(t, false, &peers) }

func start(t testing.TB, withDisk bool, peers *peer.Config) *Server {
	s := &Server{t: t, peers: peers}
	dir, err := os.MkdirTemp("", "store") // One under t.TempDir can be too long for a socket.
	s.check(err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	s.Socket = filepath.Join(dir, "socket")
	if withDisk {
		s.dir = dir
	}
	s.Start()
	return s
}

// Start starts a stopped store again.
func (s *Server) Start() {
	s.t.Helper()
	listener, err := store.Listen(s.Socket)
	s.check(err)
	config := store.Config{HostBytes: HostBlocks * disk.PageSize, DiskBytes: 4 * HostBlocks * disk.PageSize, DiskTurnover: 1e9}
	if s.dir != "" {
		config.Disk, err = disk.LockFolder(s.dir)
		s.check(err)
	}
	opened, err := store.Open(config)
	s.check(err)
	if s.peers != nil {
		s.Node, err = peer.Start(opened, *s.peers)
		s.check(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() { opened.Serve(ctx, listener) })
	s.Store, s.stop = opened, sync.OnceFunc(func() {
		cancel()
		serving.Wait()
		if s.Node != nil {
			s.Node.Close()
		}
		s.check(opened.Close())
	})
	s.t.Cleanup(s.stop)
}

// Stop stops the store.
func (s *Server) Stop() { s.stop() }

// An Engine stands in for a connector.
type Engine struct {
	*store.Session
	server *Server
	model  string
}

// Connect opens a session whose namespace follows from the engine's model.
func (s *Server) Connect(engine wire.Engine) Engine {
	s.t.Helper()
	engine.BlockBytes, engine.Namespace = disk.PageSize, fmt.Sprintf("%.16x", sha256.Sum256([]byte(engine.Model)))
	session, err := s.Hello(engine)
	s.check(err)
	return Engine{session, s, engine.Model}
}

func (e Engine) run(prompt []kv.LocalHash) (run store.Run, keys []store.Key) {
	for i, sequence := range kv.AppendSequence(nil, prompt) {
		digest := sha256.Sum256(fmt.Append(nil, e.model, sequence))
		keys = append(keys, store.Key(digest[:]))
		run.Blocks = append(run.Blocks, store.Block{Key: keys[i], Local: prompt[i], Sequence: sequence})
	}
	return run, keys
}

// Put stores a prompt that is new, and waits until it is on disk too.
func (e Engine) Put(prompt ...kv.LocalHash) {
	e.server.t.Helper()
	run, _ := e.run(prompt)
	lease, _, _, err := e.Reserve(run)
	e.server.check(err)
	e.server.check(e.Commit(lease))
	e.server.check(e.server.Flush(context.Background()))
}

// Await looks a prompt up as a connector that awaits does, and returns how many of its blocks the store then has.
func (e Engine) Await(perBlock time.Duration, prompt ...kv.LocalHash) int {
	_, keys := e.run(prompt)
	if wait := e.Session.Await(keys, 0, perBlock); wait != nil {
		wait.Wait(context.Background())
	}
	return e.Holds(prompt...)
}

// Holds is Await with no wait.
func (e Engine) Holds(prompt ...kv.LocalHash) int {
	_, keys := e.run(prompt)
	lease, tiers := e.Lookup(keys)
	if lease != 0 {
		e.server.check(e.Release(lease))
	}
	return len(tiers)
}

// Pin makes a stored prompt active until release is called.
func (e Engine) Pin(prompt ...kv.LocalHash) (release func()) {
	_, keys := e.run(prompt)
	lease, _ := e.Lookup(keys)
	return func() { e.server.check(e.Release(lease)) }
}

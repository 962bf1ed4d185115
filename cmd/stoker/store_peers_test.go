package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/stoker-llm/stoker/internal/store/peer"
	"github.com/stoker-llm/stoker/internal/store/storetest"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func secretFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

const peerSecret = "0123456789abcdef"

func TestStoreRefusesBadPeerFlags(t *testing.T) {
	socket, good := storetest.Start(t, false).Socket+"2", "--peer-secret-file "+secretFile(t, peerSecret)
	for flags, want := range map[string]string{
		"--peer-listen :0":                                       "needs --peer-secret-file",
		"--peer stores:8083":                                     "needs --peer-secret-file",
		"--peer-listen 127.0.0.1:0 --peer-tls":                   "--peer-tls needs --peer-secret-file",
		"--peer-listen nonsense":                                 "--peer-listen: ",
		"--peer 127.0.0.1":                                       `--peer: "127.0.0.1" is not HOST:PORT`,
		"--peer http://127.0.0.1:8083":                           "is not HOST:PORT",
		"--peer :8083":                                           "names no machine",
		"--peer-advertise node":                                  "needs --peer-listen",
		"--peer-listen 127.0.0.1:0 --peer-advertise 0.0.0.0":     `"0.0.0.0" is not the HOST or HOST:PORT of a machine`,
		"--peer-listen 127.0.0.1:0 --peer-secret-file=":          "the path is empty",
		"--peer-listen 127.0.0.1:0 --peer-secret-file /nowhere/": "--peer-secret-file: ",
		"--drain-grace=-1s":                                      "must not be negative",
		good:                                                     "needs --peer-listen or --peer",
		"--peer-listen 127.0.0.1:0 --peer-secret-file " + secretFile(t, "hunter2\n"): "under 16 characters",
		"--peer-listen 127.0.0.1:0 --peer-secret-file " + secretFile(t, "\n"):        "holds no secret",
	} {
		err := run(strings.Fields(fmt.Sprintf("store --socket %s --admin 127.0.0.1:0 --host-size 1MiB %s", socket, flags)))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", flags, err, want)
		}
	}
}

// runStore runs the command until stop is called, which stands for SIGTERM.
func runStore(t *testing.T, flags string) (admin string, stop func()) {
	dir, err := os.MkdirTemp("", "store") // A socket's path must be short.
	if err != nil {
		t.Fatal(err)
	}
	var command storeCommand
	admin = "127.0.0.1:" + testenv.Port(t)
	if _, err := kong.Must(&command, flagVariables()).Parse(strings.Fields(fmt.Sprintf("--socket %s/socket --host-size 1MiB --admin %s %s", dir, admin, flags))); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := command.Run(ctx, slog.New(slog.DiscardHandler)); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-ended }
	t.Cleanup(func() { stop(); os.RemoveAll(dir) })
	return admin, stop
}

// The blocks pass from a store in the test to one that the command runs, and from that to a third when it stops.
func TestStoresHandTheirBlocksOn(t *testing.T) {
	address := "127.0.0.1:" + testenv.Port(t)
	awaitStatus := func(admin, want string) {
		t.Helper()
		testenv.Await(t, want, func() bool { return strings.Contains(ctl(t, "--admin "+admin+" status"), want) })
	}
	second, stopSecond := runStore(t, "--peer-tls --peer-listen "+address+" --peer-secret-file "+secretFile(t, "\ufeff"+peerSecret+"\r\n"))
	awaitStatus(second, "The store knows no peer yet.")

	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	first := storetest.StartWithPeers(t, peer.Config{Listener: port, Peers: []string{address}, TLS: true, Secret: func() string { return peerSecret }})
	first.Connect(wire.Engine{}).Put(1, 2, 3)
	testenv.Await(t, "the first link", func() bool { return len(first.Node.Status()) == 1 && first.Node.Status()[0].State == peer.Up })
	first.Drain(t.Context())
	first.Stop()
	awaitStatus(second, "host 0 3 253")

	wrong, _ := runStore(t, "--peer-tls --peer "+address+" --peer-secret-file "+secretFile(t, peerSecret+"x"))
	awaitStatus(wrong, "PEER STATE FOUND SPEED LATENCY NOTE "+address+" failing listed - - it refuses: the two stores have different secrets")

	other := "127.0.0.1:" + testenv.Port(t)
	third, _ := runStore(t, "--peer-tls --peer-listen "+other+" --peer "+address+" --peer-secret-file "+secretFile(t, "# The fleet's\n"+peerSecret+" \n\n"))
	awaitStatus(second, other+" up inbound")
	stopSecond()
	awaitStatus(third, "host 0 3 253")
}

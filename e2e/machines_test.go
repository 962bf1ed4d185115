//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// hubIP is the address at which machines reach the test's own namespace.
const hubIP = "10.0.0.1"

// onOwnNetwork reports whether the test is in a network namespace of its own, with a bridge
// for machines. If it is not, this runs the test again in one, and the caller must return.
func onOwnNetwork(t *testing.T) bool {
	const inside = "STOKER_TEST_IN_NAMESPACE"
	if os.Getenv(inside) != "" {
		shell(t, "sh", "-ec", "ip link set lo up; ip link add hub up type bridge; ip address add "+hubIP+"/24 dev hub")
		return true
	}
	// In a PID namespace, the engines end with that run, even if it is killed.
	cmd := exec.Command("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc",
		os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v="+strconv.FormatBool(testing.Verbose()))
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), inside+"=1", "HF_HUB_OFFLINE=1"), os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		t.Errorf("in a network namespace: %v", err)
	}
	return false
}

func shell(t *testing.T, command ...string) {
	t.Helper()
	if out, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%q: %v\n%s", command, err, out)
	}
}

// A machine is a network namespace on the bridge, and a folder that stands for its disk.
type machine struct {
	name, ip, dir string
	holder        *process // It keeps the namespace.
}

// newMachine returns the nth machine, from 1.
func newMachine(t *testing.T, n int) *machine {
	m := &machine{name: fmt.Sprint("m", n), ip: fmt.Sprint("10.0.0.", 10+n), dir: t.TempDir()}
	m.holder = spawn(t, nil, "unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity")
	m.holder.await(t, "a namespace", func() bool { return m.holder.output() == "ready\n" })
	shell(t, "ip", "link", "add", "name", m.name, "up", "master", "hub", "type", "veth", "peer", "name", "eth0", "netns", m.pid())
	shell(t, m.enter("sh", "-ec", "ip link set lo up; ip link set eth0 up; ip address add "+m.ip+"/24 dev eth0")...)
	return m
}

func (m *machine) pid() string { return strconv.Itoa(m.holder.cmd.Process.Pid) }

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }

// enter returns a command that runs another on the machine.
func (m *machine) enter(command ...string) []string {
	return append([]string{"nsenter", "--net", "--target", m.pid()}, command...)
}

func (m *machine) stoker(t *testing.T, env []string, args ...string) *process {
	command := m.enter(append([]string{stokerPath(t)}, args...)...)
	return spawn(t, env, command[0], command[1:]...)
}

// received returns the bytes that have reached the machine over the network.
func (m *machine) received(t *testing.T) (bytes int) {
	t.Helper()
	table, err := os.ReadFile("/proc/" + m.pid() + "/net/dev")
	if err == nil {
		_, row, _ := strings.Cut(string(table), "eth0:")
		_, err = fmt.Sscan(row, &bytes)
	}
	if err != nil {
		t.Fatal(err)
	}
	return bytes
}

// throttle limits what the machine sends until the test ends. The rate is in tc's words.
func (m *machine) throttle(t *testing.T, rate string) {
	shell(t, m.enter("tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", rate, "burst", "64kb", "latency", "100ms")...)
	t.Cleanup(func() { shell(t, m.enter("tc", "qdisc", "del", "dev", "eth0", "root")...) })
}

// remove takes the machine off the network and wipes its disk. Its processes must have ended.
func (m *machine) remove(t *testing.T) {
	shell(t, "ip", "link", "del", "dev", m.name)
	m.holder.kill()
	if err := os.RemoveAll(m.dir); err != nil {
		t.Fatal(err)
	}
}

// publishedEvents has an engine on a machine publish its events to the others.
const publishedEvents = `--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5558"}`

// startEngine starts vLLM with the connector, on the machine's own copy of the model's folder. It does not wait.
func (m *machine) startEngine(t *testing.T) storeEngine {
	if err := os.CopyFS(m.path("model"), os.DirFS(testenv.Installed(t, "smollm2"))); err != nil {
		t.Fatal(err)
	}
	path, connector := connectorTo(t, m.path("socket"))
	return storeEngine{vllm{install: "vllm", env: []string{path}, on: m}.start(t, m.path("model"), connector, publishedEvents, "--served-model-name=smol")}
}

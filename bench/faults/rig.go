package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/freeport"
)

// patience bounds every wait for a condition.
const patience = time.Minute

// A site is where processes are run from, and where their logs go.
type site struct{ binary, logs string }

// A process is a stoker command that can be started again on the same addresses.
type process struct {
	site
	name    string
	args    []string
	address string   // Of an engine, or of a router's front door.
	spec    string   // An engine's.
	admin   string   // A router's.
	agent   *process // An engine's, or nil if the routers watch it.

	cmd    *exec.Cmd
	exited chan struct{}
}

func (p *process) logPath() string { return filepath.Join(p.logs, p.name+".log") }

func (p *process) start() error {
	log, err := os.OpenFile(p.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd, exited := exec.Command(p.binary, p.args...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return err
	}
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // ProcessState has the result.
		close(exited)
	}()
	return nil
}

func (p *process) awaitHealth(ctx context.Context) error {
	return await(ctx, p.name+" to serve", func() bool { return status(ctx, http.MethodGet, p.address+"/health", "") == http.StatusOK })
}

func (p *process) signal(signal os.Signal) {
	_ = p.cmd.Process.Signal(signal) // It may have ended already.
}

func (p *process) stop(signal os.Signal) {
	p.signal(signal)
	<-p.exited
}

// A rig is mock engines behind routers that share a bus if there are several, or if the engines have agents.
type rig struct {
	engines, routers, agents []*process
}

// A layout gives a rig's size, and further flags.
type layout struct {
	name                                 string
	engines, routers                     int
	engineFlags, routerFlags, agentFlags string
	agents                               bool
	// With roles, the first router splits every request that it can, and the others decide.
	split split
}

// start returns a rig whose routers have every engine ready.
func (s site) start(ctx context.Context, l layout) (*rig, error) {
	ports, err := freePorts(3*l.engines + 2*l.routers + 1)
	if err != nil {
		return nil, err
	}
	take := func() (port string) {
		port, ports = ports[0], ports[1:]
		return port
	}
	r, bus, workers := &rig{}, "127.0.0.1:"+take(), ""
	for i := range l.engines {
		p := &process{site: s, name: fmt.Sprintf("%s-engine-%d", l.name, i), address: "127.0.0.1:" + take()}
		p.args = strings.Fields(fmt.Sprintf("mock --listen %s --events-port %s --replay-port %s %s", p.address, take(), take(), l.engineFlags))
		p.spec = p.address
		if l.split.roles != nil {
			p.args = append(p.args, "--split-flow", l.split.flow, "--role", l.split.roles[i])
			if l.split.engine() != mock.SGLang {
				p.spec += ",role=" + l.split.roles[i]
			}
		}
		r.engines = append(r.engines, p)
		if !l.agents {
			workers += " --worker " + p.spec
			continue
		}
		p.agent = &process{site: s, name: fmt.Sprintf("%s-agent-%d", l.name, i)}
		p.agent.args = strings.Fields(fmt.Sprintf("agent --worker %s --bus nats://%s %s", p.spec, bus, l.agentFlags))
		r.agents = append(r.agents, p.agent)
	}
	for i := range l.routers {
		p := &process{site: s, name: fmt.Sprintf("%s-router-%d", l.name, i), address: "127.0.0.1:" + take(), admin: "127.0.0.1:" + take()}
		p.args = strings.Fields(fmt.Sprintf("serve --listen %s --admin %s %s %s", p.address, p.admin, workers, l.routerFlags))
		if i == 0 && l.split.roles != nil {
			p.args = append(p.args, "--disaggregate", "always")
		}
		if i > 0 {
			p.args = append(p.args, "--bus", "nats://"+bus)
		} else if l.routers > 1 || l.agents {
			p.args = append(p.args, "--bus-listen", bus)
		}
		r.routers = append(r.routers, p)
	}
	for _, p := range r.processes() {
		if err = p.start(); err == nil && p.address != "" {
			err = p.awaitHealth(ctx)
		}
		if err != nil {
			break
		}
	}
	if err == nil {
		err = r.awaitReady(ctx, r.engines...)
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *rig) processes() []*process { return slices.Concat(r.engines, r.agents, r.routers) }

func (r *rig) close() {
	for _, p := range r.processes() {
		if p.cmd != nil {
			p.stop(os.Kill)
		}
	}
}

func (r *rig) awaitReady(ctx context.Context, engines ...*process) error {
	for _, router := range r.routers {
		for _, engine := range engines {
			if err := await(ctx, router.name+" to find "+engine.name+" ready", func() bool {
				w := router.worker(ctx, engine)
				return w.Get("state").Str == "ready" && !w.Get("silent").Bool()
			}); err != nil {
				return err
			}
		}
	}
	return nil
}

// remove has every router drain an engine.
func (r *rig) remove(ctx context.Context, engine *process, grace time.Duration) error {
	for _, router := range r.routers {
		target := fmt.Sprintf("%s/workers/%s?grace=%dms", router.admin, engine.address, grace.Milliseconds())
		if code, body := call(ctx, http.MethodDelete, target, ""); code != http.StatusOK && code != http.StatusAccepted {
			return fmt.Errorf("draining %s: %d %s", engine.name, code, body)
		}
	}
	return nil
}

// add undoes remove, once the drain has ended.
func (r *rig) add(ctx context.Context, engine *process) error {
	for _, router := range r.routers {
		if err := await(ctx, engine.name+" to be added again", func() bool {
			return status(ctx, http.MethodPost, router.admin+"/workers", fmt.Sprintf(`{"spec":%q}`, engine.spec)) == http.StatusCreated
		}); err != nil {
			return err
		}
	}
	return nil
}

// worker returns what a router lists for an engine.
func (p *process) worker(ctx context.Context, engine *process) gjson.Result {
	_, list := call(ctx, http.MethodGet, p.admin+"/workers", "")
	return gjson.Get(list, fmt.Sprintf("workers.#(id==%q)", engine.address))
}

// metrics returns a router's metrics, each summed over its labels.
func (p *process) metrics(ctx context.Context) (map[string]float64, error) {
	code, page := call(ctx, http.MethodGet, p.admin+"/metrics", "")
	if code != http.StatusOK {
		return nil, fmt.Errorf("%s gives no metrics: %d %s", p.name, code, page)
	}
	sums := map[string]float64{}
	for line := range strings.Lines(page) {
		if end := strings.IndexAny(line, "{ "); end > 0 && line[0] != '#' {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			sums[line[:end]] += value
		}
	}
	return sums, nil
}

// liveHeap returns the megabytes that a router's latest collection kept. The next is due at twice that.
func liveHeap(metrics map[string]float64) float64 { return metrics["go_memstats_next_gc_bytes"] / 2e6 }

// watchHeap reads a router's live heap every second until ctx ends.
func (p *process) watchHeap(ctx context.Context) (readings []float64) {
	for pause(ctx, time.Second) {
		if metrics, err := p.metrics(ctx); err == nil {
			readings = append(readings, liveHeap(metrics))
		}
	}
	return readings
}

// control keeps no connections, so that it does not change what it counts.
var control = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}

// call returns a reply's status and body, or 0 and the error.
func call(ctx context.Context, method, target, body string) (int, string) {
	req, err := http.NewRequestWithContext(ctx, method, "http://"+target, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := control.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	if err != nil {
		return 0, err.Error()
	}
	return resp.StatusCode, string(data)
}

func status(ctx context.Context, method, target, body string) int {
	code, _ := call(ctx, method, target, body)
	return code
}

// freePorts returns ports that nothing else takes while their process is down.
func freePorts(n int) (ports []string, err error) {
	ports = make([]string, n)
	for i := range ports {
		if ports[i], err = freeport.Reserve(); err != nil {
			return nil, err
		}
	}
	return ports, nil
}

func await(ctx context.Context, what string, done func() bool) error {
	for deadline := time.Now().Add(patience); !done(); {
		if !pause(ctx, 50*time.Millisecond) || time.Now().After(deadline) {
			return fmt.Errorf("gave up waiting for %s", what)
		}
	}
	return nil
}

// pause waits for d, and reports whether ctx is still live.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

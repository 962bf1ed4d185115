package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	// Questions are drawn from so many prompts, which share sharedPrefixes openings.
	prompts, sharedPrefixes = 4096, 16
	// One client in agentOneIn is a coding agent.
	agentOneIn = 3
	// longestReturn is how soon an engine that has recovered must serve again.
	longestReturn = 30 * time.Second
)

// A chaos sends requests through two routers, while all engines but those that one request needs may be
// out of order at any time. Every answer must equal an undisturbed engine's.
type chaos struct {
	site
	seed              uint64
	requests, clients int
	faults            []fault
	// longestFault is of one freeze, hang, sleep or run of errors in three. The rest are short enough to be missed.
	longestFault time.Duration
	// viaAgents gives each engine an agent.
	viaAgents bool
	split     split

	*rig
	violations
	oracle   *mock.Server
	expected sync.Map // A content for each prompt's number.

	servedAt sync.Map // For each engine, when the latest request that it served was sent.

	sent, failed, agentStreams atomic.Int64
	splitReplies, hangUps      atomic.Int64
	ledger                     ledger         // Nil unless the fleet is split.
	done                       map[string]int // For each fault's name.
	mu                         sync.Mutex
	slowestReturn              time.Duration
}

// A fault leaves its engine running.
type fault struct {
	name  string
	cause func(c *chaos, ctx context.Context, engine *process, random *rand.Rand) error
	// stops says that the engine's process ends or stands still meanwhile.
	stops bool
}

var faults = []fault{
	{"killed", (*chaos).kill, true}, {"frozen", (*chaos).freeze, true}, {"drained", (*chaos).drain, false}, {"restarted", (*chaos).restart, true},
	{"hung", (*chaos).hang, false}, {"asleep", (*chaos).sleep, false}, {"failing at once", (*chaos).failFast, false},
}

func (c *chaos) run(ctx context.Context) (rows []measure.Row, err error) {
	c.oracle, err = mock.Start(mock.Config{Engine: c.split.engine(), NoDelay: true, NoEvents: true})
	if err != nil {
		return nil, err
	}
	defer c.oracle.Close()
	name := "chaos"
	if c.viaAgents {
		name = "chaos-agents"
	} else if c.split.roles != nil {
		name += "-" + c.split.name
	}
	c.rig, err = c.start(ctx, layout{
		name: name, engines: 4, routers: 2, agents: c.viaAgents, split: c.split,
		engineFlags: "--speedup 2 --coalesce 20ms --block-size 16 --cache-tokens 64k", routerFlags: "--stream-idle-timeout 2s",
	})
	if err != nil {
		return nil, err
	}
	defer c.close()
	before, err := c.census(ctx)
	if err != nil {
		return nil, err
	}

	c.done = map[string]int{}
	var splitRows []measure.Row
	if c.split.roles == nil {
		c.load(ctx, c.faults, c.requests)
	} else {
		splitRows = c.runSplit(ctx, name)
	}
	after, err := c.awaitRest(ctx, before)
	c.report(err)

	rows = []measure.Row{figure(name+": requests", "", c.sent.Load()), figure(name+": agents' streams among them", "", c.agentStreams.Load()), figure(name+": failed or wrong", "", c.failed.Load())}
	rows = append(rows, splitRows...)
	for _, f := range c.faults {
		rows = append(rows, figure(name+": engines "+f.name, "", c.done[f.name]))
	}
	rows = append(rows, figure(name+": slowest return to service", "s", c.slowestReturn.Seconds()))
	for _, metric := range []string{"stoker_retries_total", "stoker_migrations_total"} {
		if rows = append(rows, figure(name+": "+metric, "", after[metric])); after[metric] == 0 {
			c.report(fmt.Errorf("%s is 0, so the faults missed the requests", metric))
		}
	}
	for _, metric := range []string{goroutines, descriptors} {
		rows = append(rows, figure(name+": "+metric+" before", "", before[metric]), figure(name+": "+metric+" after", "", after[metric]))
	}
	return rows, c.joined()
}

// load has the clients send, under these faults, until the run has come to so many requests.
func (c *chaos) load(ctx context.Context, faults []fault, requests int) {
	load, stop := context.WithCancel(ctx)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	agents, seed := &traffic{oracle: c.oracle}, c.seed+uint64(len(c.done))
	for i := range uint64(c.clients) {
		if random := rand.New(rand.NewPCG(seed, i)); i%agentOneIn == 0 {
			clients.Go(func() { agents.play(ctx, load, random, c.routers, c.note) })
		} else {
			clients.Go(func() { c.send(ctx, load, random) })
		}
	}
	c.report(c.disturb(ctx, rand.New(rand.NewPCG(seed, uint64(c.clients))), faults, requests))
}

func (c *chaos) note(_ int, err error) {
	c.sent.Add(1)
	c.agentStreams.Add(1)
	if err != nil {
		c.failed.Add(1)
		c.report(err)
	}
}

// send asks one question after another for as long as load is live.
func (c *chaos) send(ctx, load context.Context, random *rand.Rand) {
	client := newClient()
	defer client.CloseIdleConnections()
	for load.Err() == nil {
		n := random.Uint64N(prompts)
		q := question{prompt: words(n%sharedPrefixes, 100) + words(sharedPrefixes+n, 20+int(n%97)), tokens: 1 + int(n%61), chat: n%3 > 0}
		want, known := c.expected.Load(n)
		if !known {
			a, err := q.ask(ctx, client, c.oracle.URL()[len("http://"):])
			c.report(err)
			want = a.content
			c.expected.Store(n, want)
		}
		q.stream, q.usage = random.IntN(4) > 0, random.IntN(2) > 0
		expected := want.(content)
		if q.stream && !q.usage {
			expected.promptTokens, expected.outputTokens = 0, 0
		}
		router := c.routers[random.IntN(len(c.routers))]
		if c.split.roles != nil && random.IntN(hangUpOneIn) == 0 {
			c.hangUp(ctx, client, random, q, router)
			continue
		}
		sentAt := time.Now()
		got, err := q.ask(ctx, client, router.address)
		if c.sent.Add(1); err == nil && got.content != expected {
			err = fmt.Errorf("got %+v, want %+v", got.content, expected)
		}
		if err != nil {
			c.failed.Add(1)
			c.report(fmt.Errorf("prompt %d through %s (chat %t, streamed %t): %w", n, router.name, q.chat, q.stream, err))
			continue
		}
		if c.servedAt.Store(got.worker, sentAt); got.prefiller != "" {
			c.servedAt.Store(got.prefiller, sentAt)
			c.splitReplies.Add(1)
		}
	}
}

// disturb causes rounds of faults until enough requests have been sent, and each
// kind has been tried on each role. A round spares the engines that a request needs, and ends when all are back.
func (c *chaos) disturb(ctx context.Context, random *rand.Rand, faults []fault, requests int) error {
	caused := map[string]int{} // For each role.
	for engine := range c.engines {
		caused[c.split.role(engine)] = 0
	}
	for slices.Min(slices.Collect(maps.Values(caused))) < len(faults) || c.sent.Load() < int64(requests) {
		victims := c.split.victims(random, len(c.engines))
		victims = victims[:1+random.IntN(len(victims))]
		errs := make([]error, len(victims))
		var round sync.WaitGroup
		for i, victim := range victims {
			role := c.split.role(victim)
			kind, random := caused[role]%len(faults), rand.New(rand.NewPCG(c.seed, random.Uint64()))
			caused[role]++
			c.done[faults[kind].name]++
			round.Go(func() {
				pause(ctx, between(random, 100*time.Millisecond, time.Second))
				if errs[i] = faults[kind].cause(c, ctx, c.engines[victim], random); errs[i] == nil {
					errs[i] = c.awaitReturn(ctx, c.engines[victim], faults[kind].name)
				}
			})
		}
		round.Wait()
		if err := errors.Join(append(errs, ctx.Err())...); err != nil {
			return err
		}
		if err := c.awaitReady(ctx, c.engines...); err != nil {
			return err
		}
		if c.ledger != nil {
			if _, err := c.ledger.read(ctx, c.engines); err != nil {
				return err
			}
		}
	}
	return nil
}

// awaitReturn waits until an engine whose fault has ended is ready on every router and has served a new request, and times that.
func (c *chaos) awaitReturn(ctx context.Context, engine *process, fault string) error {
	if err := engine.awaitHealth(ctx); err != nil {
		return err
	}
	mended := time.Now()
	if err := c.awaitReady(ctx, engine); err != nil {
		return err
	}
	if err := await(ctx, engine.name+" to serve again", func() bool {
		at, served := c.servedAt.Load(engine.address)
		return served && at.(time.Time).After(mended)
	}); err != nil {
		return err
	}
	took := time.Since(mended)
	if took > longestReturn {
		c.report(fmt.Errorf("%s, which was %s, took %v to return to service", engine.name, fault, took))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.slowestReturn = max(c.slowestReturn, took)
	return nil
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

func (*chaos) kill(ctx context.Context, engine *process, random *rand.Rand) error {
	engine.stop(os.Kill)
	pause(ctx, between(random, 0, 2*time.Second))
	return engine.start()
}

func (*chaos) restart(_ context.Context, engine *process, _ *rand.Rand) error {
	engine.stop(syscall.SIGTERM)
	return engine.start()
}

// freeze ends with the engine going on as if nothing had happened, or being killed.
func (c *chaos) freeze(ctx context.Context, engine *process, random *rand.Rand) error {
	engine.signal(syscall.SIGSTOP)
	c.endure(ctx, random)
	if random.IntN(3) == 0 {
		return c.kill(ctx, engine, random)
	}
	engine.signal(syscall.SIGCONT)
	return nil
}

// endure waits for as long as a fault lasts.
func (c *chaos) endure(ctx context.Context, random *rand.Rand) {
	if random.IntN(3) == 0 {
		pause(ctx, c.longestFault)
	} else {
		pause(ctx, between(random, time.Second, 4*time.Second))
	}
}

// trouble has the engine pass its health checks and serve nothing, from one request to it until another.
func (c *chaos) trouble(ctx context.Context, engine *process, random *rand.Rand, begin, end string) error {
	post := func(path string) error {
		if code, body := call(ctx, http.MethodPost, engine.address+path, ""); code != http.StatusOK {
			return fmt.Errorf("POST %s to %s: %d %s", path, engine.name, code, body)
		}
		return nil
	}
	if err := post(begin); err != nil {
		return err
	}
	c.endure(ctx, random)
	return post(end)
}

func (c *chaos) hang(ctx context.Context, engine *process, random *rand.Rand) error {
	return c.trouble(ctx, engine, random, "/mock/fault?hang", "/mock/fault")
}

func (c *chaos) sleep(ctx context.Context, engine *process, random *rand.Rand) error {
	if c.split.engine() == mock.SGLang {
		return c.trouble(ctx, engine, random, "/pause_generation", "/continue_generation")
	}
	if random.IntN(2) == 0 {
		return c.trouble(ctx, engine, random, "/pause", "/resume")
	}
	return c.trouble(ctx, engine, random, "/sleep", "/wake_up")
}

// failFast leaves out status 400, which is passed on as the client's own mistake.
func (c *chaos) failFast(ctx context.Context, engine *process, random *rand.Rand) error {
	statuses := []int{200, 401, 404, 429, 500, 503}
	return c.trouble(ctx, engine, random, fmt.Sprint("/mock/fault?status=", statuses[random.IntN(len(statuses))]), "/mock/fault")
}

// drain takes the engine off both routers, with a grace that may be too short, and then adds it again.
// One that has an agent is withdrawn by that.
func (c *chaos) drain(ctx context.Context, engine *process, random *rand.Rand) error {
	if engine.agent != nil {
		engine.agent.stop(syscall.SIGTERM)
		return engine.agent.start()
	}
	if err := c.remove(ctx, engine, time.Duration(random.IntN(100))*time.Millisecond); err != nil {
		return err
	}
	return c.add(ctx, engine)
}

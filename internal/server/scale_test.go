package server_test

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	natsserver "github.com/nats-io/nats-server/v2/server"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/observe/scale"
	"github.com/stoker-llm/stoker/internal/observe/scale/live"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A script stands for the sizing rule and the pods of one router.
type script struct {
	mu         sync.Mutex
	advice     scale.Advice
	supply     scale.Supply
	rounds     int
	pods       []kube.Pod
	marked     []string
	everMarked bool
}

func (s *script) use(c *server.Config) {
	c.Scale.Pods, c.Scale.Interval = s, quick
	c.Scale.Advise = func(_ time.Time, supply func(scale.Group) scale.Supply) []scale.Advice {
		s.mu.Lock()
		advice := s.advice
		s.rounds++
		s.mu.Unlock()
		if advice.Wanted == 0 {
			return nil
		}
		found := supply(advice.Group)
		s.edit(func() { s.supply = found })
		return []scale.Advice{advice}
	}
}

func (s *script) edit(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
}

func (s *script) advise(workers, wanted int, why string, leaving ...string) {
	s.edit(func() {
		s.advice = scale.Advice{Group: scale.Group{Model: builtin.Model}, Workers: workers, Wanted: wanted, Why: why, Leaving: leaving, Idle: time.Hour}
	})
}

func (s *script) setPods(pods ...kube.Pod) { s.edit(func() { s.pods = pods }) }

func (s *script) Pods() (pods []kube.Pod) {
	s.edit(func() { pods = s.pods })
	return pods
}

func (s *script) MarkLeaving(ids []string) {
	s.edit(func() { s.marked, s.everMarked = ids, s.everMarked || len(ids) > 0 })
}

func (s *script) await(t *testing.T, what string, done func() bool) {
	t.Helper()
	testenv.Await(t, what, func() (ok bool) {
		s.edit(func() { ok = done() })
		return ok
	})
}

// pass waits for some rounds.
func (s *script) pass(t *testing.T, rounds int) {
	t.Helper()
	s.edit(func() { rounds += s.rounds })
	s.await(t, "time to pass", func() bool { return s.rounds >= rounds })
}

func cordons(c *server.Config) { c.Scale.Cordon = true }

func joins(url string) func(*server.Config) { return func(c *server.Config) { c.Bus.URL = url } }

// size returns the first entry of /scale.
func (r *rig) size() live.Size {
	var reply admin.Scale
	if err := json.Unmarshal([]byte(r.do(http.MethodGet, r.AdminURL+"/scale", nil).body), &reply); err != nil {
		r.t.Fatal(err)
	}
	return append(reply.Models, live.Size{})[0]
}

func (r *rig) awaitWhy(text string) (size live.Size) {
	r.t.Helper()
	r.await("the reason "+text, func() bool {
		size = r.size()
		return strings.Contains(size.Why, text)
	})
	return size
}

func (r *rig) cordoned() (ids []string) {
	for id, w := range r.workers() {
		if w.Cordoned {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}

func (r *rig) awaitCordoned(ids ...string) {
	r.t.Helper()
	r.await("the cordon of "+strings.Join(ids, ", "), func() bool { return slices.Equal(r.cordoned(), ids) })
}

func TestPodsTeachTheStartUpTimeAndAreCounted(t *testing.T) {
	t.Parallel()
	var s script
	long := time.Now().Add(-24 * time.Hour)
	old := kube.Pod{Name: "old", Workload: "engines", Workers: []string{"old:1", "old:2"}, Created: long, Ready: long.Add(90 * time.Second)}
	flapped := kube.Pod{Name: "flapped", Workload: "engines", Workers: []string{"flapped:1", "flapped:2"}, Created: long, Ready: long.Add(40 * time.Minute)}
	restarted := kube.Pod{Name: "restarted", Workload: "engines", Workers: []string{"r:1", "r:2"}, Created: long, Ready: long.Add(time.Second), Restarted: true}
	s.setPods(flapped, old, restarted)
	r := start(t, nil, s.use)
	for _, id := range slices.Concat(flapped.Workers, old.Workers, restarted.Workers[:1]) {
		scaleUp(t, id, mock.Config{}, r)
	}
	s.pass(t, 2)
	scaleDown("r:1", r)
	scaleUp(t, "elsewhere", mock.Config{Model: "with-other-pods"}, r)

	fresh := kube.Pod{Name: "fresh", Workload: "engines", Created: time.Now()}
	s.setPods(flapped, old, fresh,
		kube.Pod{Name: "alien", Workload: "unknown", Created: time.Now()},
		kube.Pod{Name: "ending", Workload: "engines", Created: time.Now(), Deleting: true},
		kube.Pod{Name: "homeless", Workload: "engines", Created: time.Now(), Stuck: "no node has a GPU"},
		kube.Pod{Name: "slow", Workload: "engines", Created: long})
	s.advise(4, 7, "busy")
	size := r.awaitWhy("busy; pod homeless is not counted as starting: no node has a GPU")
	if size.Workers != 4 || size.Starting != 2 || size.StartupSeconds != 90 || size.WorkersPerPod != 2 || r.keda("model=stoker-mock") != 4 {
		t.Errorf("the size is %+v, or %d pods", size, r.keda("model=stoker-mock"))
	}
	s.await(t, "the rule to hear of the supply", func() bool { return s.supply == scale.Supply{Starting: 2, Startup: 90 * time.Second} })
	if a, b, starting := r.keda(""), r.keda("model=typo"), r.metric("stoker_workers_starting"); a != -400 || b != -404 || starting != 2 {
		t.Errorf("an ambiguous model reads as %d and an unknown one as %d, and %v are starting", a, b, starting)
	}

	// A start that the router sees is worth more than one that it reads of.
	fresh.Workers, fresh.Ready = []string{"fresh:1", "fresh:2"}, time.Now()
	s.setPods(flapped, old, fresh, kube.Pod{Name: "slow", Workload: "engines", Created: long})
	r.awaitWhy("pod slow is not counted as starting: not ready within")
	scaleUp(t, "fresh:1", mock.Config{}, r)
	r.await("the new time", func() bool { return r.size().StartupSeconds != 90 })
	learned := r.size()
	if learned.Starting != 0 || learned.StartupSeconds <= 0 || learned.StartupSeconds > time.Since(fresh.Created).Seconds()+0.001 {
		t.Errorf("after the start, the size is %+v", learned)
	}
	// A restart of its container is no start.
	scaleDown("fresh:1", r)
	s.pass(t, 3)
	scaleUp(t, "fresh:1", mock.Config{}, r)
	s.pass(t, 3)
	if got := r.size().StartupSeconds; got != learned.StartupSeconds {
		t.Errorf("a restart changed the start-up time from %v to %v", learned.StartupSeconds, got)
	}
}

func TestListedWorkersTeachTheStartUpTime(t *testing.T) {
	t.Parallel()
	var s script
	r := start(t, nil, s.use, scalesEvery(leisurely))
	scaleUp(t, "first", mock.Config{}, r)
	s.pass(t, 2)
	address, listed := "127.0.0.1:"+testenv.Port(t), time.Now()
	r.enlist("http://" + address)
	r.await("it to be counted", func() bool { return r.size().Starting == 1 })
	s.pass(t, 3)
	startMocks(t, 1, mock.Config{Listen: address})
	r.await("it to serve", func() bool { return r.size().Workers == 2 })
	if size := r.size(); size.Starting != 0 || size.StartupSeconds <= 0 || size.StartupSeconds > time.Since(listed).Seconds()+0.001 {
		t.Errorf("the size is %+v", size)
	}
}

func TestAModelThatIsReplacedIsForgotten(t *testing.T) {
	t.Parallel()
	var s script
	r := start(t, nil, s.use, wakes)
	s.setPods(kube.Pod{Name: "a", Workload: "engines", Workers: []string{"a"}}, kube.Pod{Name: "b", Workload: "others", Workers: []string{"b"}})
	scaleUp(t, "a", mock.Config{Model: "old"}, r)
	scaleUp(t, "b", mock.Config{Model: "sleeper"}, r)
	s.pass(t, 2)
	s.setPods(kube.Pod{Name: "c", Workload: "engines", Workers: []string{"c"}})
	scaleDown("a", r)
	scaleDown("b", r)
	scaleUp(t, "c", mock.Config{Model: "new"}, r)
	r.await("the old model to go", func() bool { return r.listedModels() == `["new","sleeper"]` })
}

func TestACordonLapsesIfNoWorkerLeaves(t *testing.T) {
	t.Parallel()
	var s, plain script
	r, untouched := start(t, nil, s.use, cordons), start(t, nil, plain.use)
	for _, id := range []string{"a", "b"} {
		scaleUp(t, id, mock.Config{}, r, untouched)
	}
	plain.advise(2, 1, "quiet", "b")
	s.advise(2, 1, "quiet", "b")
	if size := untouched.awaitWhy("quiet"); !slices.Equal(size.Leaving, []string{"b"}) || untouched.cordoned() != nil {
		t.Errorf("without the flag the size is %+v, and %v are cordoned", size, untouched.cordoned())
	}
	s.await(t, "a mark to come and go", func() bool { return s.everMarked && len(s.marked) == 0 })
	s.pass(t, 5)
	if ids := r.cordoned(); ids != nil || r.size().Wanted != 1 || !strings.Contains(r.log.String(), "no worker was removed") {
		t.Errorf("after the lapse %v are cordoned, and the size is %+v", ids, r.size())
	}
	plain.edit(func() {
		if plain.everMarked {
			t.Error("without the flag, a pod was marked")
		}
	})
}

func TestAnyWorkerThatLeavesCountsForOneThatWasNamed(t *testing.T) {
	t.Parallel()
	var s script
	r := start(t, nil, s.use, cordons, scalesEvery(leisurely))
	for _, id := range []string{"a", "b", "c", "d"} {
		scaleUp(t, id, mock.Config{}, r)
	}
	s.advise(4, 2, "quiet", "b", "c")
	r.awaitCordoned("b", "c")
	scaleDown("a", r)
	r.awaitCordoned("b")
	scaleDown("d", r)
	r.awaitCordoned()
	s.await(t, "the marks to be taken off", func() bool { return len(s.marked) == 0 })
}

func TestWholePodsLeave(t *testing.T) {
	t.Parallel()
	var s script
	s.setPods(kube.Pod{Name: "a", Workload: "w", Workers: []string{"a:1", "a:2"}}, kube.Pod{Name: "b", Workload: "w", Workers: []string{"b:1", "b:2"}})
	r := start(t, nil, s.use, cordons, scalesEvery(leisurely))
	for _, id := range []string{"a:1", "a:2", "b:1", "b:2"} {
		scaleUp(t, id, mock.Config{}, r)
	}
	s.advise(4, 3, "half a pod", "b:2")
	if size := r.awaitWhy("half a pod"); size.Leaving != nil || r.keda("") != 2 {
		t.Errorf("the size is %+v", size)
	}
	s.advise(4, 1, "a pod and a half", "b:2", "a:1", "b:1")
	r.awaitCordoned("b:1", "b:2")
	r.awaitKEDA("", 1)
}

func TestRoutersGiveOneAnswerWhileTheyRoll(t *testing.T) {
	t.Parallel()
	nats := bustest.Start(t)
	var oldest, second, newest script
	a := start(t, nil, oldest.use, joins(nats.URL), cordons, scalesEvery(leisurely))
	// Its long interval keeps it young.
	b := start(t, nil, second.use, joins(nats.URL), cordons, scalesEvery(frozen))
	c := start(t, nil, newest.use, joins(nats.URL), cordons)
	for _, id := range []string{"x", "y", "z"} {
		scaleUp(t, id, mock.Config{}, a, b, c)
	}
	newest.advise(3, 1, "the newest knows little", "x", "y")
	oldest.advise(3, 2, "the oldest knows best", "z")
	b.awaitCordoned("z")
	newest.await(t, "the pod to be marked", func() bool { return slices.Equal(newest.marked, []string{"z"}) })

	oldest.advise(3, 5, "the oldest wants more")
	for _, r := range []*rig{a, b, c} {
		r.awaitWhy("the oldest wants more")
		if got := r.size().Wanted; got != 5 || r.metric("stoker_workers_wanted") != 5 {
			t.Errorf("a router wants %d", got)
		}
		r.awaitCordoned()
	}
	a.Close()
	for _, r := range []*rig{b, c} {
		if size := r.awaitWhy("this router is new"); size.Wanted != 5 {
			t.Errorf("after the leader left, the size is %+v", size)
		}
	}
	b.Close()
	if size := c.awaitWhy("the newest knows little"); size.Wanted != 1 {
		t.Errorf("in the end, the size is %+v", size)
	}
}

func TestANewRouterLearnsOfModelsThatSleep(t *testing.T) {
	t.Parallel()
	nats, config := bustest.Start(t), mock.Config{Adapters: []string{"tuned"}}
	a := start(t, nil, wakes, scalesEvery(quick), joins(nats.URL))
	scaleUp(t, "w", config, a)
	a.awaitKEDA("", 0)
	scaleDown("w", a)

	// A router that had no history of its own would ask for a worker.
	b := start(t, nil, wakes, scalesEvery(quick), joins(nats.URL))
	b.awaitKEDA("model=stoker-mock", 0)
	a.Close()
	c := start(t, nil, wakes, scalesEvery(quick), joins(nats.URL))
	c.await("the models", func() bool { return c.listedModels() == `["stoker-mock","tuned"]` })
	c.wantStatus("a mistyped name", <-c.ask("tunde"), 404, "")
	if x, y := b.keda(""), c.keda(""); x != 0 || y != 0 {
		t.Errorf("after the roll, the routers want %d and %d", x, y)
	}

	answer := c.ask("tuned")
	b.awaitKEDA("", 1)
	c.awaitKEDA("", 1)
	scaleUp(t, "w2", config, b, c)
	c.wantStatus("the held request", <-answer, 200, "")
	b.awaitKEDA("", 0)
	c.awaitKEDA("", 0)
}

func TestAnyRouterWakesAnUnknownFleetAtOnce(t *testing.T) {
	t.Parallel()
	nats := bustest.Start(t)
	a, b := start(t, nil, wakes, scalesEvery(frozen), joins(nats.URL)), start(t, nil, wakes, scalesEvery(frozen), joins(nats.URL))
	a.await("the bus", func() bool { return a.metric("stoker_replica_peers") == 1 })
	answer := b.ask(builtin.Model)
	a.awaitKEDA("model=stoker-mock", 1)
	scaleUp(t, "w", mock.Config{}, a, b)
	b.wantStatus("the held request", <-answer, 200, "")
}

func TestRoutersThatMayNotUseTheSubjectAnswerByThemselves(t *testing.T) {
	t.Parallel()
	deny := &natsserver.SubjectPermission{Deny: []string{"stoker.*.scale"}}
	nats, err := natsserver.NewServer(&natsserver.Options{Host: "127.0.0.1", Port: -1, NoLog: true, NoSigs: true, Users: []*natsserver.User{
		{Username: "router", Password: "secret", Permissions: &natsserver.Permissions{Publish: deny, Subscribe: deny}},
	}})
	if err != nil {
		t.Fatal(err)
	}
	nats.Start()
	t.Cleanup(func() { nats.Shutdown(); nats.WaitForShutdown() })
	testenv.Await(t, "the bus", func() bool { return nats.Addr() != nil })
	address := url.URL{Scheme: "nats", User: url.UserPassword("router", "secret"), Host: nats.Addr().String()}
	var one, other script
	a, b := start(t, nil, one.use, joins(address.String())), start(t, nil, other.use, joins(address.String()))
	scaleUp(t, "w", mock.Config{}, a, b)
	one.advise(1, 2, "one")
	other.advise(1, 3, "other")
	a.awaitKEDA("", 2)
	b.awaitKEDA("", 3)
	b.await("the refusal to be logged", func() bool { return strings.Contains(b.log.String(), "Permissions Violation") })
	b.await("the other subjects to work", func() bool { return b.metric("stoker_replica_peers") == 1 })
	b.ok(chatPath, chat("Hello"))
}

func TestANewRouterCountsThePodsThatItHasYetToReachButNotARolloutsSurge(t *testing.T) {
	t.Parallel()
	var s script
	long := time.Now().Add(-24 * time.Hour)
	s.setPods(
		kube.Pod{Name: "reached", Workload: "w", Workers: []string{"reached"}, Created: long, Ready: long},
		kube.Pod{Name: "unreached", Workload: "w", Created: long, Ready: long},
		kube.Pod{Name: "surge", Workload: "w", Created: time.Now().Add(2 * frozen)})
	r := start(t, nil, s.use, scalesEvery(frozen))
	scaleUp(t, "reached", mock.Config{}, r)
	if size := r.awaitWhy("too little is known"); size.Wanted != 2 || size.Starting != 2 {
		t.Errorf("the size is %+v", size)
	}
}

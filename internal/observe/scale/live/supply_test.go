package live

import (
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/observe/scale"
	"github.com/stoker-llm/stoker/internal/route"
)

type podList []kube.Pod

func (l podList) Pods() []kube.Pod   { return l }
func (podList) MarkLeaving([]string) {}

func TestAnAgentsWorkerAndItsPodCountOnce(t *testing.T) {
	s, now := stopped(t), time.Now()
	g := s.group(now, scale.Group{Model: "m"})
	pods := podList{{Name: "a", Workload: "w", Created: now}, {Name: "b", Workload: "w", Created: now}}
	s.config.Pods = pods
	check := func(when string, at time.Time, id string, want int) {
		t.Helper()
		s.surveySupply(at, []catalog.Worker{{Config: route.WorkerConfig{ID: id}, Added: now, Ready: true}}, map[string]*group{id: g})
		if g.starting != want || g.early != want {
			t.Errorf("%s, %d are starting and %d of them early; want %d", when, g.starting, g.early, want)
		}
	}
	check("before the list of pods has the worker", now, "a", 1)
	pods[0].Workers = []string{"a"}
	check("once it has", now.Add(time.Second), "a", 1)
	pods[0].Workers, pods[0].Name = nil, "c"
	check("beside a worker that is in no pod", now.Add(time.Minute), "outside", 2)
}

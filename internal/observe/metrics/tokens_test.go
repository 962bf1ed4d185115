package metrics

import (
	"strconv"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/route"
)

func TestDepartedModelsGoWithNoScrape(t *testing.T) {
	router, _ := route.New(route.Config{})
	worker, _ := router.Add(route.WorkerConfig{ID: "w", Models: []string{"m"}, Space: route.Space{Model: "m", BlockSize: 16}})
	worker.SetStanding(route.Standing{Routable: true})
	reservation, err := router.Reserve(time.Unix(1e9, 0), &route.Request{Model: "m", Light: true})
	if err != nil {
		t.Fatal(err)
	}
	counts := &tokens{serves: func(model string) bool { return model == "0" }, models: map[string]*tokenCounts{}}
	for i := range 5 * minPruned {
		counts.observe(&dispatch.Report{Request: &route.Request{Model: strconv.Itoa(i)}, Reservation: reservation})
	}
	if len(counts.models) > minPruned || counts.models["0"] == nil {
		t.Errorf("%d models are counted", len(counts.models))
	}
}

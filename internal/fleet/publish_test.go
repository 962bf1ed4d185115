package fleet

import (
	"fmt"
	"log/slog"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestALargeFleetsCatalogCatchesUp(t *testing.T) {
	router, err := route.New(route.Config{})
	if err != nil {
		t.Fatal(err)
	}
	f := New(Config{}, router, slog.New(slog.DiscardHandler))
	defer f.Close()
	for i := range 2 * largeFleet {
		id := fmt.Sprint("w", i)
		w, err := f.AddRemote(engine.Spec{ID: id, URL: "http://" + id + ".invalid"}, monitor.Description{Info: engine.Info{Models: []engine.Model{{ID: "m"}}}})
		if err != nil {
			t.Fatal(err)
		}
		w.Admit()
	}
	testenv.Await(t, "every worker to be in the catalog", func() bool {
		dialects := f.Catalog.Dialects("m")
		return len(dialects) == 1 && len(dialects[0].Workers) == 2*largeFleet
	})
}

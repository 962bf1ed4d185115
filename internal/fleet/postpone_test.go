package fleet

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/route"
)

func TestALargeFleetsCatalogCatchesUp(t *testing.T) {
	router, err := route.New(route.Config{})
	if err != nil {
		t.Fatal(err)
	}
	f := New(Config{Router: router, Log: slog.New(slog.DiscardHandler)})
	defer f.Close()
	for i := range 2 * largeFleet {
		id := fmt.Sprint("w", i)
		w, err := f.AddRemote(engine.Spec{ID: id, URL: "http://" + id + ".invalid"}, engine.Info{Models: []engine.Model{{ID: "m"}}}, false)
		if err != nil {
			t.Fatal(err)
		}
		w.Admit()
	}
	for start := time.Now(); len(f.catalog.Load().servers["m"]) != 2*largeFleet; time.Sleep(time.Millisecond) {
		if time.Since(start) > 30*time.Second {
			t.Fatalf("the catalog has %d workers", len(f.catalog.Load().servers["m"]))
		}
	}
}

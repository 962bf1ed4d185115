package live

import (
	"encoding/json"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/route"
)

// stopped returns a service whose rounds the test makes, at times of its choosing.
func stopped(t *testing.T) *Service {
	router, err := route.New(route.Config{})
	if err != nil {
		t.Fatal(err)
	}
	log := slog.New(slog.DiscardHandler)
	f := fleet.New(fleet.Config{Wake: catalog.Wake{Timeout: time.Minute}}, router, log)
	t.Cleanup(f.Close)
	s, err := Start(Config{Cordon: true}, f, nil, log)
	if err != nil {
		t.Fatal(err)
	}
	s.Close()
	s.outbox = make(chan []byte, 1)
	return s
}

const asleep = `{"sender":"1","started":"1","leads":true,
	"names":[{"name":"m","used":900000,"kept":0,"came":900000,"entries":[{"id":"m","aliases":["n"],"entry":{"id":"m"}}]},{"name":"x","stranger":true,"used":0,"kept":0,"came":0}],
	"rows":[{"model":"m","role":"decode","wanted":0,"leaving":["a"],"cordon":true,"startup_seconds":30},{"model":"m","role":"encode"}]}`

// FuzzHear checks that whatever a router hears, it goes on answering, and says only what others accept.
func FuzzHear(f *testing.F) {
	for _, seed := range []string{asleep, `{"sender":"1","gone":true}`, `{"rows":[{"model":"m","wanted":-1}]}`, `{"names":[{"name":"m","entries":[{"id":"m"}]}]}`, "null", "["} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		s, now := stopped(t), time.Now()
		if s.hear(now, payload) != nil {
			return
		}
		for _, at := range []time.Time{now, now.Add(time.Minute)} { // By the second, the sender has gone.
			s.round(at, true)
			if _, err := parse(<-s.outbox); err != nil {
				t.Error(err)
			}
			if wanted, _ := s.Replicas("", ""); wanted < 0 {
				t.Errorf("%d are wanted", wanted)
			}
			for _, model := range s.fleet.Catalog.Models() {
				if !json.Valid(model.JSON) {
					t.Errorf("a model's entry is %q", model.JSON)
				}
			}
		}
	})
}

func TestBadMessagesAreRefused(t *testing.T) {
	for _, payload := range []string{
		"", `{"rows":[{"model":""}]}`, `{"rows":[{"model":"m","wanted":2000000}]}`, `{"rows":[{"model":"m","startup_seconds":1e30}]}`,
		`{"names":[{"name":"m","used":-1}]}`, `{"names":[{"name":"m","entries":[{"id":"m","entry":7}]}]}`,
		`{"names":[` + strings.Repeat(`{"name":"m"},`, maxItems) + `{"name":"m"}]}`,
	} {
		if _, err := parse([]byte(payload)); err == nil {
			t.Errorf("%.100s was taken", payload)
		}
	}
}

func TestManyAdaptersFitInAMessage(t *testing.T) {
	s, now := stopped(t), time.Now()
	if err := s.hear(now, []byte(asleep)); err != nil {
		t.Fatal(err)
	}
	s.round(now, true)
	for range 4000 {
		s.models["m"].entries = append(s.models["m"].entries, engine.Model{ID: "adapter", JSON: []byte(`{"id":"` + strings.Repeat("a", 500) + `"}`)})
	}
	s.round(now.Add(time.Minute), true)
	payload := <-s.outbox
	if m, err := parse(payload); err != nil || len(payload) > bus.MaxPayload || len(m.Names[0].Entries) < 500 || m.Names[0].Entries[0].ID != "m" {
		t.Errorf("the message has %d bytes: %v", len(payload), err)
	}
}

func TestASleepingModelIsKeptForAWeek(t *testing.T) {
	s, now := stopped(t), time.Now()
	if err := s.hear(now, []byte(asleep)); err != nil {
		t.Fatal(err)
	}
	for days, models := range []int{1, 1, 1, 1, 1, 1, 1, 1, 0} {
		s.round(now.Add(time.Duration(days)*23*time.Hour), true)
		if got := s.fleet.Catalog.Models(); len(got) != models || len(s.rows) != models || models > 0 && s.rows[0].Wanted != 0 {
			t.Errorf("on day %d the models are %v, and the rows %v", days, got, s.rows)
		}
	}
}

func TestALapsedCordonRestsForAnHour(t *testing.T) {
	s, now, size := stopped(t), time.Now(), Size{Workers: 4, Wanted: 3, Leaving: []string{"a"}}
	var p patience
	for minutes := range 75 {
		if got, want := s.persists(now.Add(time.Duration(minutes)*time.Minute), &p, &size), minutes <= 8 || minutes >= 69; got != want {
			t.Errorf("after %d minutes the cordon is %v", minutes, got)
		}
	}
	if s.persists(now.Add(80*time.Minute), &p, &size) {
		t.Error("the second cordon did not lapse")
	}
	size.Leaving = []string{"a", "b"}
	if !s.persists(now.Add(81*time.Minute), &p, &size) {
		t.Error("a greater fall is not worth another try")
	}
}

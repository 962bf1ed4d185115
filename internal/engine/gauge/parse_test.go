package gauge

import (
	"encoding/json/v2"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func TestAReportIsMendedOrRefused(t *testing.T) {
	got, err := ParseStore([]byte(`{"host_tokens_per_second":-1,"disk_tokens_per_second":1e-320,"id":"a\nb","new":[1],
		"link":{"tokens_per_second":5,"latency_seconds":-2,"problem":"` + strings.Repeat("x", 999) + `"},"links":[` + strings.Repeat("{},", 999) + `{}]}`))
	want := Store{ID: "a b", Link: Link{Speed: 5, Problem: strings.Repeat("x", maxProblem)}, Links: make([]Link, MaxLinks)}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, bad := range []string{"", `{"host_tokens_per_second":NaN}`, `{"host_tokens_per_second":1e999}`, `{"id":7}`, "{}" + strings.Repeat(" ", maxStoreJSON)} {
		if _, err := ParseStore([]byte(bad)); err == nil {
			t.Errorf("%.40q passed", bad)
		}
	}
}

// An agent encodes again what it has read, and a router must take that.
func TestTheLargestReportSurvivesAnAgent(t *testing.T) {
	quotes := func(n int) string { return strings.Repeat(`"`, n) }
	link := Link{quotes(maxName), math.Pi * 1e14, math.Pi * 1e-300, quotes(maxProblem)}
	largest := Store{
		ID: quotes(maxName), Namespace: quotes(maxName), Link: link, Links: slices.Repeat([]Link{link}, MaxLinks),
		Traits: slices.Repeat([]Trait{{quotes(maxTrait), quotes(maxTrait)}}, MaxTraits),
	}
	text, _ := json.Marshal(largest)
	if got, err := ParseStore(text); err != nil || !reflect.DeepEqual(got, largest) {
		t.Errorf("one of %d bytes has changed: %v", len(text), err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(`{"host_tokens_per_second":9,"id":"a","traits":[{"name":"n","value":"v"}],"links":[{"peer":"b","problem":"\u0000"}]}`))
	f.Add([]byte(`{"from":"b","tip":"18446744073709551615","wait_seconds":0.5,"worth_seconds":1e9}`))
	f.Add([]byte(`{"wait_seconds":-1}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		settles(t, data, ParseStore)
		if p := settles(t, data, ParsePrefetch); !(p.Wait >= 0 && p.Worth >= 0 && p.Wait+p.Worth <= 2*maxSeconds) {
			t.Errorf("the hint is %+v", p)
		}
	})
}

// settles checks that what parse has passed can be encoded, and passes again unchanged.
func settles[T any](t *testing.T, data []byte, parse func([]byte) (T, error)) T {
	first, err := parse(data)
	if err != nil {
		return first
	}
	text, err := json.Marshal(first)
	if err != nil {
		t.Fatal(err)
	}
	if second, err := parse(text); err != nil || !reflect.DeepEqual(first, second) {
		t.Errorf("%+v came back as %+v, %v", first, second, err)
	}
	return first
}

package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
)

var client = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}, Timeout: 5 * time.Minute}

// An api is a route, and what only its whole streams hold.
type api struct{ path, end string }

var (
	chatAPI      = api{"/v1/chat/completions", "data: [DONE]"}
	messagesAPI  = api{"/v1/messages", "event: message_stop"}
	responsesAPI = api{"/v1/responses", "event: response.completed"}
)

func (a api) open(r *routers.Router, body []byte) (*http.Response, error) {
	return client.Post(r.URL+a.path, "application/json", bytes.NewReader(body))
}

// send makes one request, and checks that its stream is whole.
func (a api) send(r *routers.Router, body []byte) error {
	resp, err := a.open(r, body)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK || !bytes.Contains(reply, []byte(a.end)) || bytes.Contains(reply, []byte(`"error":`)) {
		return fmt.Errorf("%s answered %s, %.300q (%v)", r.Name, resp.Status, reply, err) //nolint:errorlint // It may be nil.
	}
	return nil
}

// cost returns the router's CPU time for each request, in microseconds. It
// counts the whole process: events, collection and polling too.
func (a api) cost(r *routers.Router, inFlight int, bodies [][]byte) (float64, error) {
	before := r.CPU()
	var group errgroup.Group
	group.SetLimit(inFlight)
	for _, body := range bodies {
		group.Go(func() error { return a.send(r, body) })
	}
	err := group.Wait()
	time.Sleep(50 * time.Millisecond) // For the last events.
	return float64((r.CPU() - before).Microseconds()) / float64(len(bodies)), err
}

// Another build may cost at most closeShare more. Telling so small a difference takes closeRuns.
const closeShare, closeRuns = 0.05, 40

// costs holds samples by router.
type costs map[string]measure.Samples

// alternate gives each router in turn the same new work: once to warm up, and then for each run.
func (a api) alternate(all []*routers.Router, inFlight int, work func() [][]byte) (costs, error) {
	result := costs{}
	runs := measure.Runs
	if routers.OtherBinary != "" {
		runs = closeRuns
	}
	for run := range runs + 1 {
		bodies := work()
		slices.Reverse(all) // So that none is always first.
		for _, r := range all {
			sample, err := a.cost(r, inFlight, bodies)
			if err != nil {
				return nil, err
			}
			if run > 0 {
				result[r.Name] = append(result[r.Name], sample)
			}
		}
	}
	return result, nil
}

// rows compares Stoker with each named peer.
func (c costs) rows(work string, target float64, peers ...string) (rows []measure.Row) {
	if routers.OtherBinary != "" {
		peers, target = []string{routers.OtherBuild}, 1/(1+closeShare)
	}
	for _, peer := range peers {
		rows = append(rows, measure.Cost(work+", against "+peer, "CPU µs", c[routers.Stoker], c[peer], target))
	}
	return rows
}

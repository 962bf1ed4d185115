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
	return client.Post(r.NextURL()+a.path, "application/json", bytes.NewReader(body))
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

// startAll starts Stoker and the others.
func startAll(others []string, start func(name string) (*routers.Router, error)) (all []*routers.Router, closeAll func(), err error) {
	closeAll = func() {
		for _, r := range all {
			r.Close()
		}
	}
	for _, name := range append([]string{routers.Stoker}, others...) {
		r, err := start(name)
		if err != nil {
			closeAll()
			return nil, nil, err
		}
		all = append(all, r)
	}
	return all, closeAll, nil
}

// inTurn gives each router in turn the same new work: once to warm up, which does not count, and then for each run.
func inTurn(all []*routers.Router, work func() [][]byte, do func(r *routers.Router, bodies [][]byte, counts bool) error) error {
	runs := measure.Runs
	if routers.OtherBinary != "" {
		runs = closeRuns
	}
	for run := range runs + 1 {
		bodies := work()
		slices.Reverse(all) // So that none is always first.
		for _, r := range all {
			if err := do(r, bodies, run > 0); err != nil {
				return err
			}
		}
	}
	return nil
}

// alternate returns each router's costs.
func (a api) alternate(all []*routers.Router, inFlight int, work func() [][]byte) (costs, error) {
	result := costs{}
	return result, inTurn(all, work, func(r *routers.Router, bodies [][]byte, counts bool) error {
		sample, err := a.cost(r, inFlight, bodies)
		if counts {
			result[r.Name] = append(result[r.Name], sample)
		}
		return err
	})
}

// A goal is the most CPU time that Stoker may take, as a share of a peer's. With 0 there is none.
type goal struct {
	peer  string
	share float64
	// everyRun has the worst run judged, in place of the medians.
	everyRun bool
}

// rivals returns the goals' peers, unless another build takes their place.
func rivals(goals []goal) (peers []string) {
	if routers.OtherBinary != "" {
		return []string{routers.OtherBuild}
	}
	for _, g := range goals {
		peers = append(peers, g.peer)
	}
	return peers
}

// rows compares Stoker's CPU time with each peer's.
func (c costs) rows(work string, goals []goal) (rows []measure.Row) {
	if routers.OtherBinary != "" {
		goals = []goal{{peer: routers.OtherBuild, share: 1 + closeShare}}
	}
	for _, g := range goals {
		ours, theirs := c[routers.Stoker], c[g.peer]
		row, target := measure.Cost(work+", against "+g.peer, "CPU µs", ours, theirs, 0), 0.0
		if g.share > 0 {
			target = 1 / g.share
		}
		if g.everyRun {
			worst := 0
			for i := range ours {
				if ours[i]/theirs[i] > ours[worst]/theirs[worst] {
					worst = i
				}
			}
			rows = append(rows, row)
			row = measure.Cost(row.Name+", in the worst run", row.Unit, ours[worst:][:1], theirs[worst:][:1], 0)
		}
		row.Target = target
		rows = append(rows, row)
	}
	return rows
}

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/store/control"
)

const (
	routerAdmin = "127.0.0.1:8081"
	storeAdmin  = "127.0.0.1:8082"
	ctlTimeout  = time.Minute
	maxCtlBytes = 64 << 20
	drainPoll   = 200 * time.Millisecond
)

type ctlCommand struct {
	Admin      string     `placeholder:"ADDR" help:"Admin port of a router or a store. The default is 127.0.0.1:8081, or for pools 127.0.0.1:8082."`
	AdminToken string     `placeholder:"TOKEN" help:"Bearer token of the admin port."`
	AdminCA    string     `name:"admin-ca" placeholder:"FILE" help:"Certificates that the admin port must be signed by, in place of the system's. It implies https."`
	JSON       bool       `help:"Print the reply as JSON."`
	Store      string     `placeholder:"NAME" help:"Reach the store of this --name over the bus, in place of --admin."`
	Bus        bus.Config `embed:""`

	out io.Writer // Standard output, if nil.

	Status  ctlStatus  `cmd:"" help:"Show a router's workers, miss account and findings, or a store's pools and peers."`
	Explain ctlExplain `cmd:"" help:"Show where a router would send a request, and why."`
	Request ctlRequest `cmd:"" help:"Show what became of a request, or how far it has come."`
	Scale   ctlScale   `cmd:"" help:"Show how many workers a router wants for each model, and why."`
	Add     ctlAdd     `cmd:"" help:"Add a worker to a router, until that restarts."`
	Drain   ctlDrain   `cmd:"" help:"Give a worker no new requests, and wait until it has left the router."`
	Undrain ctlUndrain `cmd:"" help:"Undo a drain, even after the worker has left."`
	Reset   ctlReset   `cmd:"" help:"Empty a store's pools, or take blocks out of one."`
}

type ctlExplain struct {
	Request string `arg:"" optional:"" help:"A request's body, or a file that holds one. The default is standard input."`
	apiFlag `embed:""`
}

func (c *ctlExplain) Run(ctx context.Context, ctl *ctlCommand) (err error) {
	body := []byte(c.Request)
	switch {
	case c.Request == "" || c.Request == "-":
		body, err = io.ReadAll(io.LimitReader(os.Stdin, maxCtlBytes))
	case !strings.HasPrefix(strings.TrimSpace(c.Request), "{"):
		body, err = os.ReadFile(c.Request)
	}
	if err != nil {
		return err
	}
	var e admin.Explanation
	if err := ctl.askRouter(ctx, http.MethodPost, "/explain?api="+url.QueryEscape(c.API), body, &e); err != nil {
		return err
	}
	rows := [][]any{{"WORKER", "RANK", "IN FLIGHT", "COST MS", "PROMPT", "DEVICE", "HOST", "DISK", "PREDICTED", ""}}
	notes := [][]any{
		{"COST MS is the request's wait and prefill there, plus the delay that it brings on others."},
		{"DEVICE is the prefix that events confirm, in tokens; HOST and DISK add to it. PREDICTED is what recent routing implies."},
	}
	fetches := slices.ContainsFunc(e.Workers, func(w admin.Candidate) bool { return w.CachedTokens.Fetched > 0 })
	if fetches {
		rows[0] = slices.Insert(rows[0], len(rows[0])-1, "FETCHED", "FROM")
		notes = append(notes, []any{"FETCHED is what the worker's store would add, from that of the worker under FROM."})
	}
	roles := slices.ContainsFunc(e.Workers, func(w admin.Candidate) bool { return w.Role != "" })
	if roles {
		rows[0] = slices.Insert(rows[0], len(rows[0])-1, "ROLE", "PREFILL MS", "DECODE MS")
		notes = append(notes, []any{"A split request costs one worker's PREFILL MS plus another's DECODE MS. COST MS is for serving it whole, with its reply."})
	}
	for _, w := range slices.SortedStableFunc(slices.Values(e.Workers), func(a, b admin.Candidate) int { return cmp.Compare(a.CostMS, b.CostMS) }) {
		cached := w.CachedTokens
		row := []any{w.ID, w.Rank, w.InFlight, fmt.Sprintf("%.1f", w.CostMS), e.PromptTokens, cached.Device, cached.Host, cached.Disk, cached.Predicted}
		if fetches {
			row = append(row, cached.Fetched, cmp.Or(w.FetchedFrom, "-"))
		}
		if roles {
			row = append(row, cmp.Or(w.Role, "-"), halfCost(w.PrefillCostMS), halfCost(w.DecodeCostMS))
		}
		rows = append(rows, append(row, chosenFor(&e, &w)))
	}
	return ctl.print(e, rows, notes)
}

func halfCost(ms float64) string {
	if ms == 0 {
		return "-"
	}
	return fmt.Sprintf("%.1f", ms)
}

func chosenFor(e *admin.Explanation, w *admin.Candidate) string {
	switch {
	case w.ID == e.PrefillWorker && w.Rank == e.PrefillRank:
		return "chosen to prefill"
	case w.ID != e.Chosen || w.Rank != e.ChosenRank:
		return ""
	case e.PrefillWorker != "":
		return "chosen to decode"
	}
	return "chosen"
}

type ctlDrain struct {
	ID    string        `arg:"" help:"The worker's id, as status lists it."`
	Grace time.Duration `env:"-" help:"Break off the requests that are left after this long. The default is to wait for all."`
}

func (c *ctlDrain) Run(ctx context.Context, ctl *ctlCommand) error {
	var worker admin.Worker
	path := "/workers/" + url.PathEscape(c.ID)
	if c.Grace != 0 {
		path += "?grace=" + url.QueryEscape(c.Grace.String())
	}
	if err := ctl.askRouter(ctx, http.MethodDelete, path, nil, &worker); err != nil {
		return err
	}
	if worker.InFlight > 0 {
		fmt.Fprintf(os.Stderr, "waiting for %d requests to end\n", worker.InFlight)
	}
	for worker.State == health.Draining {
		time.Sleep(drainPoll)
		var fleet workerList
		if err := ctl.askRouter(ctx, http.MethodGet, "/workers", nil, &fleet); err != nil {
			return err
		}
		worker.State, worker.InFlight = "removed", 0
		if i := slices.IndexFunc(fleet.Workers, func(w admin.Worker) bool { return w.ID == c.ID }); i >= 0 {
			worker = fleet.Workers[i]
		}
	}
	if worker.State != "removed" {
		return fmt.Errorf("worker %q was brought back while it drained, and is now %s", c.ID, printable(string(worker.State)))
	}
	return ctl.print(worker, [][]any{{"WORKER", "STATE"}, {worker.ID, worker.State}})
}

type ctlReset struct {
	Tier   string         `arg:"" help:"device, host, disk or all."`
	Hashes []control.Hash `arg:"" optional:"" help:"Sequence hashes of the blocks. With none, the whole pool is emptied."`
	Worker string         `env:"-" placeholder:"ID" help:"Whose device pool, where several engines share the store."`
}

func (c *ctlReset) Run(ctx context.Context, ctl *ctlCommand) error {
	request := control.Request{Operation: control.OpReset, Worker: c.Worker}
	if c.Tier != "all" {
		if _, err := control.ParseTier(c.Tier); err != nil {
			return fmt.Errorf("%w, or all", err)
		}
		request.Tier = c.Tier
	}
	if len(c.Hashes) > 0 {
		request.SequenceHashes = c.Hashes
		return resetBlocks(ctx, ctl, request)
	}
	var result control.PoolsReset
	if err := ctl.askStore(ctx, request, &result); err != nil {
		return err
	}
	rows := [][]any{{"POOL", "RESULT"}}
	for _, pool := range result.Reset {
		rows = append(rows, []any{pool, "reset"})
	}
	for _, why := range result.NotDone {
		rows = append(rows, []any{"device", why})
	}
	return ctl.print(result, rows)
}

func resetBlocks(ctx context.Context, ctl *ctlCommand, request control.Request) error {
	var result control.BlocksReset
	if err := ctl.askStore(ctx, request, &result); err != nil {
		return err
	}
	rows := [][]any{{"SEQUENCE HASH", "RESULT"}}
	list := func(hashes []control.Hash, outcome string) {
		for _, hash := range hashes {
			rows = append(rows, []any{uint64(hash), outcome})
		}
	}
	list(result.ResetBlocks, "reset")
	list(result.NotFound, "not found")
	list(result.NotReset, "not reset: "+cmp.Or(result.NotDone, "in use"))
	return ctl.print(result, rows)
}

// Validate is called by kong. A bus with no store must not leave a reset to the default admin port.
func (c *ctlCommand) Validate() error {
	if c.Bus.Enabled() && c.Store == "" && c.Admin == "" {
		return errors.New("--bus needs --store, the name of the store to reach")
	}
	return nil
}

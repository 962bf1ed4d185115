package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus"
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

	Status  ctlStatus  `cmd:"" help:"Show a router's workers, miss account and findings, or a store's pools."`
	Explain ctlExplain `cmd:"" help:"Show where a router would send a request, and why."`
	Drain   ctlDrain   `cmd:"" help:"Give a worker no new requests, and wait until it has left the router."`
	Reset   ctlReset   `cmd:"" help:"Empty a store's pools, or take blocks out of one."`
}

type ctlExplain struct {
	Request string `arg:"" optional:"" help:"A chat or completion body, or a file that holds one. The default is standard input."`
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
	if err := ctl.askRouter(ctx, http.MethodPost, "/explain", body, &e); err != nil {
		return err
	}
	rows := [][]any{{"WORKER", "RANK", "IN FLIGHT", "COST MS", "PROMPT", "DEVICE", "HOST", "DISK", "PREDICTED", ""}}
	for _, w := range slices.SortedStableFunc(slices.Values(e.Workers), func(a, b admin.Candidate) int { return cmp.Compare(a.CostMS, b.CostMS) }) {
		mark, cached := "", w.CachedTokens
		if w.ID == e.Chosen && w.Rank == e.ChosenRank {
			mark = "chosen"
		}
		rows = append(rows, []any{w.ID, w.Rank, w.InFlight, fmt.Sprintf("%.1f", w.CostMS), e.PromptTokens, cached.Device, cached.Host, cached.Disk, cached.Predicted, mark})
	}
	return ctl.print(e, rows, [][]any{
		{"COST MS is the request's wait and prefill there, plus the delay that it brings on others."},
		{"DEVICE is the prefix that events confirm, in tokens; HOST and DISK add to it. PREDICTED is what recent routing implies."},
	})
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
	for draining := worker.State != "removed"; draining; {
		time.Sleep(drainPoll)
		var fleet workerList
		if err := ctl.askRouter(ctx, http.MethodGet, "/workers", nil, &fleet); err != nil {
			return err
		}
		draining = slices.ContainsFunc(fleet.Workers, func(w admin.Worker) bool { return w.ID == c.ID && w.State == worker.State })
	}
	worker.State, worker.InFlight = "removed", 0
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

func (c *ctlCommand) askRouter(ctx context.Context, method, path string, body []byte, result any) error {
	if c.Store != "" {
		return errors.New("this needs a router's --admin, not --store")
	}
	return c.call(ctx, routerAdmin, method, path, body, result)
}

func (c *ctlCommand) askStore(ctx context.Context, request control.Request, result any) error {
	if c.Store == "" {
		method, path, body := request.HTTP()
		return c.call(ctx, storeAdmin, method, path, body, result)
	}
	b, err := bus.Open(c.Bus, "stoker ctl", slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	defer b.Close()
	ctx, cancel := context.WithTimeout(ctx, ctlTimeout)
	defer cancel()
	return control.Ask(ctx, b, c.Store, request, result)
}

// Validate is called by kong. A bus with no store must not leave a reset to the default admin port.
func (c *ctlCommand) Validate() error {
	if c.Bus.Enabled() && c.Store == "" && c.Admin == "" {
		return errors.New("--bus needs --store, the name of the store to reach")
	}
	return nil
}

// call sends a request to --admin, or else to fallback, and reads the reply into result.
func (c *ctlCommand) call(ctx context.Context, fallback, method, path string, body []byte, result any) error {
	base := strings.TrimRight(cmp.Or(c.Admin, fallback), "/")
	switch scheme, _, given := strings.Cut(base, "://"); {
	case !given && c.AdminCA != "":
		base = "https://" + base
	case !given:
		base = "http://" + base
	case c.AdminCA != "" && !strings.EqualFold(scheme, "https"):
		return errors.New("--admin-ca needs an https address in --admin")
	}
	client, err := c.client()
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, method, base+path, bytes.NewReader(body))
	if err != nil {
		return fmt.Errorf("--admin: %w", err)
	}
	request.Header.Set("Content-Type", "application/json")
	if token := strings.TrimSpace(c.AdminToken); token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := client.Do(request)
	if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the admin port's certificate is not trusted (see --admin-ca): %s", printable(failure.Err.Error()))
	}
	if err != nil {
		return fmt.Errorf("no answer from the admin port (set it with --admin): %w", err)
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxCtlBytes))
	switch {
	case err != nil:
		return err
	case response.StatusCode/100 != 2:
		message := cmp.Or(gjson.GetBytes(reply, "error.message").Str, base+path+" answered "+response.Status)
		return &control.Error{Status: response.StatusCode, Message: printable(message)}
	case json.Unmarshal(reply, result) != nil:
		return fmt.Errorf("%s is not the admin port of a router or a store", base)
	}
	return nil
}

// client returns one that trusts --admin-ca. It follows no redirect, which could take the token elsewhere.
func (c *ctlCommand) client() (*http.Client, error) {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}
	if c.AdminCA != "" {
		roots, err := access.ReadCAs(c.AdminCA)
		if err != nil {
			return nil, fmt.Errorf("--admin-ca: %w", err)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	return &http.Client{
		Transport: transport, Timeout: ctlTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}, nil
}

// print writes the reply for --json, and else the tables that have rows.
func (c *ctlCommand) print(reply any, tables ...[][]any) error {
	out := cmp.Or[io.Writer](c.out, os.Stdout)
	if c.JSON {
		return json.NewEncoder(out).Encode(reply)
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for i, rows := range tables {
		if i > 0 && len(rows) > 0 {
			fmt.Fprintln(table)
		}
		for _, row := range rows {
			cells := make([]string, len(row))
			for i, cell := range row {
				cells[i] = printable(fmt.Sprint(cell))
			}
			fmt.Fprintln(table, strings.Join(cells, "\t"))
		}
	}
	return table.Flush()
}

// printable keeps a name that an engine chose from breaking the table, driving
// the terminal or turning the text's direction.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) || !utf8.ValidString(text) {
		return strconv.Quote(text)
	}
	return text
}

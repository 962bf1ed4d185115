package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/store/control"
	"github.com/stoker-llm/stoker/internal/store/peer"
)

type ctlStatus struct {
	Tier   string `arg:"" optional:"" help:"Only this pool of a store: device, host or disk."`
	Worker string `env:"-" placeholder:"ID" help:"Whose device pool, where several engines share the store."`
}

func (c *ctlStatus) Run(ctx context.Context, ctl *ctlCommand) error {
	request := control.Request{Operation: control.OpStatus, Tier: c.Tier, Worker: c.Worker}
	if c.Tier != "" {
		var pool control.Pool
		if err := ctl.askStore(ctx, request, &pool); err != nil {
			return err
		}
		return ctl.print(pool, poolRows(pool))
	}
	if ctl.Store == "" {
		if err := printRouter(ctx, ctl); !isNotFound(err) {
			return err
		}
	}
	var list control.PoolList
	if err := ctl.askStore(ctx, request, &list); isNotFound(err) && c.Worker == "" {
		return errors.New("--admin is not the admin port of a router or a store; a router's is 127.0.0.1:8081 by default")
	} else if err != nil {
		return err
	}
	rows := poolRows(list.Pools...)
	if s3 := list.S3; s3 != nil {
		rows = append(rows, []any{"s3", "", "", "", fmt.Sprint(s3.Objects, " objects"), cmp.Or(s3.Problem, s3.State)})
	}
	return ctl.print(list, rows, peerRows(list.Peers))
}

func isNotFound(err error) bool {
	refusal, ok := errors.AsType[*control.Error](err)
	return ok && refusal.Status == http.StatusNotFound
}

type workerList struct {
	Workers []admin.Worker `json:"workers"`
}

// A routerStatus has no Misses and nil Findings if the router is too old to give them.
type routerStatus struct {
	workerList
	Misses *misses.Summary `json:"misses,omitempty"`
	admin.Diagnosis
}

func printRouter(ctx context.Context, ctl *ctlCommand) error {
	var s routerStatus
	if err := ctl.askRouter(ctx, http.MethodGet, "/workers", nil, &s.workerList); err != nil {
		return err
	}
	for path, result := range map[string]any{"/misses": &s.Misses, "/diagnosis": &s.Diagnosis} {
		if err := ctl.askRouter(ctx, http.MethodGet, path, nil, result); err != nil && !isNotFound(err) {
			return err
		}
	}
	return ctl.print(s, s.workerRows(), s.asleepRows(), s.missRows(), s.findingRows())
}

func (s *routerStatus) workerRows() [][]any {
	accounts := map[string]misses.Account{}
	for _, w := range cmp.Or(s.Misses, &misses.Summary{}).Workers {
		accounts[w.ID] = w.Account
	}
	findings := map[string][]string{}
	for _, f := range s.Findings {
		for _, id := range f.Workers {
			findings[id] = append(findings[id], f.Kind)
		}
	}
	rows := [][]any{{"WORKER", "STATE", "MODELS", "IN FLIGHT", "BLOCKS", "INDEX", "HIT", "NOTE"}}
	for _, w := range s.Workers {
		hit := "-"
		if a := accounts[w.ID]; a.PromptTokens > 0 {
			hit = percent(a.Share(a.Hit))
		}
		note := cmp.Or(w.Problem, strings.Join(findings[w.ID], ", "), strings.Join(w.Warnings, "; "))
		if counts := setbacks(&w); counts != "" {
			note = strings.TrimSpace(note + " (" + counts + ")")
		}
		rows = append(rows, []any{w.ID, w.State, strings.Join(w.Models, ","), w.InFlight, w.IndexedBlocks, w.Index, hit, note})
	}
	if slices.ContainsFunc(s.Workers, func(w admin.Worker) bool { return w.Role != "" }) {
		rows[0] = slices.Insert(rows[0], 2, "ROLE")
		for i, w := range s.Workers {
			rows[i+1] = slices.Insert(rows[i+1], 2, any(cmp.Or(w.Role, "-")))
		}
	}
	return rows
}

// setbacks lists the worker's counts of trouble that are not 0.
func setbacks(w *admin.Worker) string {
	var parts []string
	for i, n := range []int{w.Errors, w.Retries, w.Migrations, w.Ejections} {
		if n > 0 {
			parts = append(parts, english.Plural(n, []string{"error", "retry", "migration", "ejection"}[i], ""))
		}
	}
	return strings.Join(parts, ", ")
}

func (s *routerStatus) asleepRows() [][]any {
	if len(s.Asleep) == 0 {
		return nil
	}
	return [][]any{{"Asleep until a request comes: " + strings.Join(s.Asleep, ", ")}}
}

func (s *routerStatus) missRows() [][]any {
	if s.Misses == nil || s.Misses.PromptTokens == 0 {
		return nil
	}
	head := []any{"MODEL", "PROMPT TOKENS"}
	fetches := s.Misses.HasFetches()
	for _, part := range s.Misses.Columns(fetches) {
		head = append(head, strings.ToUpper(part.Label()))
	}
	for _, e := range s.Misses.LargerCache {
		head = append(head, fmt.Sprintf("HIT AT %dX CACHE", e.Factor))
	}
	rows, models := [][]any{head}, slices.DeleteFunc(slices.Clone(s.Misses.Models), func(m misses.ModelAccount) bool { return m.PromptTokens == 0 })
	if len(models) > 1 {
		models = append(models, misses.ModelAccount{Model: "(all)", Account: s.Misses.Account, LargerCache: s.Misses.LargerCache})
	}
	for _, m := range models {
		row := []any{m.Model, humanize.Comma(m.PromptTokens)}
		for _, part := range m.Columns(fetches) {
			row = append(row, percent(m.Share(part.Tokens)))
		}
		for _, e := range m.LargerCache {
			row = append(row, percent(e.HitRate))
		}
		rows = append(rows, row)
	}
	return rows
}

func (s *routerStatus) findingRows() (rows [][]any) {
	if s.Findings != nil && len(s.Findings) == 0 {
		return [][]any{{"No findings."}}
	}
	for i, f := range s.Findings {
		if i > 0 {
			rows = append(rows, nil)
		}
		rows = append(rows, []any{f.Kind + subject(f)}, []any{"  Problem:", f.Problem}, []any{"  Cure:", f.Cure})
		if f.Flag != "" {
			rows = append(rows, []any{"  Engine flag:", f.Flag})
		}
	}
	return rows
}

// subject says what a finding is about, in words that follow its kind.
func subject(f diagnose.Finding) (words string) {
	const mostNamed = 8
	if f.Model != "" {
		words = " in " + f.Model
	}
	if len(f.Workers) > 0 {
		words += " on " + strings.Join(f.Workers[:min(len(f.Workers), mostNamed)], ", ")
	}
	if more := len(f.Workers) - mostNamed; more > 0 {
		words += fmt.Sprintf(" and %d more", more)
	}
	return words
}

func percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }

func poolRows(pools ...control.Pool) [][]any {
	count := func(n *int) any {
		if n == nil {
			return "?"
		}
		return *n
	}
	rows := [][]any{{"POOL", "ACTIVE", "INACTIVE", "EMPTY", "USED", "NOTE"}}
	for _, p := range pools {
		used := ""
		if p.CapacityBytes > 0 {
			used = humanize.IBytes(uint64(p.UsedBytes)) + " of " + humanize.IBytes(uint64(p.CapacityBytes))
		}
		rows = append(rows, []any{strings.TrimSpace(p.Tier + " " + p.Worker), count(p.ActiveBlocks), count(p.InactiveBlocks), count(p.EmptyBlocks), used, p.NotDone})
	}
	return rows
}

// peerRows returns none for a store that does not share.
func peerRows(peers []peer.Peer) [][]any {
	if peers == nil {
		return nil
	}
	if len(peers) == 0 {
		return [][]any{{"The store knows no peer yet."}}
	}
	rows := [][]any{{"PEER", "STATE", "FOUND", "SPEED", "LATENCY", "NOTE"}}
	for _, p := range peers {
		speed, latency := "-", "-"
		if p.BytesPerSecond > 0 {
			speed, latency = humanize.Bytes(uint64(p.BytesPerSecond))+"/s", fmt.Sprintf("%.2f ms", 1e3*p.LatencySeconds)
		}
		rows = append(rows, []any{p.Address, p.State, p.Origin, speed, latency, p.Problem})
	}
	return rows
}

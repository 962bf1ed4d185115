package kube

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// leavingCost is the deletion cost of a pod that should go first. It is odd enough to tell our marks from anyone else's.
const leavingCost = "-786537"

// These are in poll intervals.
const (
	// strayPolls is how long a mark stays that this router has never wanted. It may be that of a router
	// that has gone, or of one that disagrees and will put it back, so the two must not take turns quickly.
	strayPolls = 30
	// retryPolls is the pause after a patch has failed.
	retryPolls = 5
)

// A marker keeps our deletion cost on the pods of the workers that were last named, and off the rest.
type marker struct {
	pods     dynamic.ResourceInterface
	interval time.Duration
	log      *slog.Logger
	wake     chan struct{}
	leaving  atomic.Pointer[[]string] // Nil until some are named, or none is.
	refusal  atomic.Pointer[error]    // Nil unless the latest patch was forbidden.

	// Only run uses the rest.
	marks                map[string]mark // By uid.
	allowed, saidIgnored bool
	failing              bool
}

type mark struct {
	keepUntil time.Time // When to take off a cost of ours that is not wanted. It is zero unless the pod has one, or should.
	patched   string    // The pod's version that was last patched.
}

func (m *marker) name(workerIDs []string) {
	m.leaving.Store(new(slices.Clone(workerIDs)))
	pause.Wake(m.wake)
}

func (m *marker) run(ctx context.Context, latest func() *view) {
	for pause.OrWake(ctx, m.interval, m.wake) {
		v := latest()
		err := m.tryRight(ctx, v)
		if err == nil {
			err = m.markAll(ctx, v, time.Now())
		}
		if err != nil && !m.failing && !apierrors.IsForbidden(err) && ctx.Err() == nil {
			m.log.Warn("cannot set a pod's deletion cost; still trying", "error", err)
		}
		m.failing = err != nil
		if m.failing {
			pause.For(ctx, retryPolls*m.interval)
		}
	}
}

// tryRight makes a dry run, so that a missing right is named at the start and not at the first shrinking.
func (m *marker) tryRight(ctx context.Context, v *view) error {
	if m.allowed || len(v.sources) == 0 {
		return nil
	}
	_, err := m.patch(ctx, v.sources[0].name, struct{}{}, metav1.DryRunAll)
	return err
}

func (m *marker) markAll(ctx context.Context, v *view, now time.Time) (err error) {
	named := m.leaving.Load()
	if named == nil { // A router that has just started has no opinion.
		return nil
	}
	marks := map[string]mark{}
	for i, p := range v.sources {
		k := m.marks[p.uid]
		wanted := slices.ContainsFunc(v.pods[i].Workers, func(id string) bool { return slices.Contains(*named, id) })
		switch {
		case wanted:
			k.keepUntil = now
		case p.cost != leavingCost && k.patched != p.version:
			continue
		case k.keepUntil.IsZero():
			k.keepUntil = now.Add(strayPolls * m.interval)
		}
		switch {
		case err != nil || p.deleting || k.patched == p.version:
		case wanted && p.stateful:
			m.sayIgnored(p)
		case wanted && p.cost == "":
			err = m.setCost(ctx, p, &k, new(leavingCost))
		case !wanted && !now.Before(k.keepUntil):
			err = m.setCost(ctx, p, &k, nil)
		}
		marks[p.uid] = k
	}
	m.marks = marks
	return err
}

func (m *marker) sayIgnored(p *pod) {
	if !m.saidIgnored {
		m.saidIgnored = true
		m.log.Warn("a StatefulSet ignores deletion costs and removes its last pod, so none is set; run the engines in a Deployment", "workload", p.workload)
	}
}

// setCost patches only the version that was read, so it cannot undo a cost that somebody has set since. Nil takes the cost off.
func (m *marker) setCost(ctx context.Context, p *pod, k *mark, cost *string) error {
	applied, err := m.patch(ctx, p.name, map[string]any{"resourceVersion": p.version, "annotations": map[string]*string{costAnnotation: cost}})
	if err == nil {
		k.patched = p.version
	}
	if applied && cost == nil { // If it comes back, another router wants it.
		k.keepUntil = time.Time{}
	}
	return err
}

// patch gives no error if the pod has changed or gone, as the watch will bring that news.
func (m *marker) patch(ctx context.Context, name string, metadata any, dryRun ...string) (applied bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	body, _ := json.Marshal(map[string]any{"metadata": metadata}) // It holds only strings.
	_, err = m.pods.Patch(ctx, name, types.MergePatchType, body, metav1.PatchOptions{DryRun: dryRun})
	switch {
	case apierrors.IsForbidden(err):
		m.allowed = false
		m.refusal.Store(new(err))
	case err == nil || apierrors.IsConflict(err) || apierrors.IsNotFound(err):
		m.allowed = true
		m.refusal.Store(nil)
		return err == nil, nil
	}
	return false, err
}

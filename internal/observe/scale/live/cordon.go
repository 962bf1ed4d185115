package live

import (
	"slices"
	"time"
)

// A cordon lapses if no worker has left within lapse, which allows for an HPA's default
// wait of five minutes. The next then waits for respite, unless the fleet or the advice changes.
const lapse, respite = 8 * minute, hour

// patience bounds a group's cordon, which costs capacity if nobody acts on it.
type patience struct {
	// since is when the cordon began, and lapsedAt when it was given up. At most one is set.
	since, lapsedAt time.Time
	// workers and leaving are the numbers of each at that time.
	workers, leaving int
}

// persists reports whether the workers that should leave are to be cordoned.
func (s *Service) persists(now time.Time, p *patience, size *Size) bool {
	leaving := len(size.Leaving)
	if !p.lapsedAt.IsZero() && size.Workers == p.workers && leaving <= p.leaving && now.Sub(p.lapsedAt) < s.span(respite) {
		return false
	}
	switch {
	case leaving == 0:
		*p = patience{}
	case p.since.IsZero() || size.Workers < p.workers:
		*p = patience{since: now, workers: size.Workers}
	case now.Sub(p.since) > s.span(lapse):
		*p = patience{lapsedAt: now, workers: size.Workers, leaving: leaving}
		if s.config.Cordon {
			s.log.Warn("no worker was removed, so those that should leave get new conversations again; check the autoscaler's minimum and tolerance",
				"model", size.Model, "workers", size.Workers, "wanted", size.Wanted)
		}
	}
	return !p.since.IsZero()
}

// copy keeps in step with the leader's row, so that a cordon which has lapsed does not return when the leader goes.
func (p *patience) copy(now time.Time, r *row) {
	switch {
	case len(r.Leaving) == 0:
		p.since = time.Time{}
	case !r.Cordon && p.lapsedAt.IsZero():
		*p = patience{lapsedAt: now, workers: r.Workers, leaving: len(r.Leaving)}
	case r.Cordon && (p.since.IsZero() || r.Workers < p.workers):
		*p = patience{since: now, workers: r.Workers}
	}
}

// stillLeaving corrects a list that was made when the group had so many workers. Any that has left since counts as one of the list.
func (g *group) stillLeaving(ids []string, then int) []string {
	due := max(len(ids)-max(then-len(g.serving), 0), 0)
	ids = slices.DeleteFunc(slices.Clone(ids), func(id string) bool {
		_, serves := slices.BinarySearch(g.serving, id)
		return !serves
	})
	return ids[:min(due, len(ids))]
}

// wholePods takes as many pods as the list has workers for, in its order. Half a pod cannot be removed.
func (s *Service) wholePods(g *group, ids []string) (whole []string) {
	if g.perPod <= 1 {
		return ids
	}
	for _, id := range ids {
		if !slices.Contains(whole, id) && len(whole)+g.perPod <= len(ids) {
			whole = append(whole, s.supply.podOf[id]...)
		}
	}
	return whole
}

// cordon acts on the answer.
func (s *Service) cordon() {
	if !s.config.Cordon {
		return
	}
	var ids []string
	for i := range s.rows {
		if s.rows[i].Cordon {
			ids = append(ids, s.rows[i].Leaving...)
		}
	}
	// A worker may have joined this router since the leader named it.
	s.fleet.Router.Cordon(ids)
	if s.cordoned == nil || !slices.Equal(ids, s.cordoned) {
		s.cordoned = append([]string{}, ids...)
		s.config.Pods.MarkLeaving(ids)
	}
}

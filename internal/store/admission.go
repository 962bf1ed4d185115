package store

import "time"

// rememberedKeys is the size of the table of blocks that were turned away.
const rememberedKeys = 1 << 20

// An admission decides which blocks are worth wearing the disk for. A block
// that has been reused always is. Any other spends from a budget of bytes,
// which starts at a day's allowance, or the disk's size if that is less, and refills at a steady rate.
type admission struct {
	budget, limit, perSecond float64
	refilled                 time.Time
	// refused holds fingerprints. One that is stored again was reused, though
	// too late for the host tier to see it.
	refused []uint32
}

func newAdmission(now time.Time, diskBytes int64, turnover float64) admission {
	limit := float64(diskBytes) * min(turnover, 1)
	return admission{budget: limit, limit: limit, perSecond: float64(diskBytes) * turnover / (24 * time.Hour).Seconds(), refilled: now}
}

func fingerprint(key Key) (slot uint64, mark uint32) {
	h := hashKey(key)
	return h % rememberedKeys, uint32(h>>32) | 1
}

func (a *admission) admit(now time.Time, key Key, bytes int, reused bool) bool {
	if elapsed := now.Sub(a.refilled).Seconds(); elapsed > 0 {
		a.budget, a.refilled = min(a.budget+elapsed*a.perSecond, a.limit), now
	}
	if slot, mark := fingerprint(key); reused || a.refused != nil && a.refused[slot] == mark {
		return true
	}
	if a.budget < float64(bytes) {
		return false
	}
	a.budget -= float64(bytes)
	return true
}

func (a *admission) remember(key Key) {
	if a.refused == nil {
		a.refused = make([]uint32, rememberedKeys)
	}
	slot, mark := fingerprint(key)
	a.refused[slot] = mark
}

package diagnose

import "github.com/stoker-llm/stoker/internal/fleet/kube"

// WatchPods has each poll name what keeps pods from being found or used. The function must not block.
func (d *Doctor) WatchPods(problems func() []kube.Problem) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.podProblems = problems
}

// namePodProblems is called with the lock held.
func (d *Doctor) namePodProblems(faults map[faultKey]Finding) {
	if d.podProblems == nil {
		return
	}
	for _, p := range d.podProblems() {
		faults[faultKey{kind: p.Kind, worker: p.Cure}] = Finding{Kind: p.Kind, Problem: p.Text, Cure: p.Cure} // One kind may need several cures at once.
	}
}

package route

import "github.com/stoker-llm/stoker/internal/route/speed"

// A WorkerStatus is a snapshot of a worker, summed over its ranks.
type WorkerStatus struct {
	Routable, Cordoned bool
	// InFlight counts this router's reservations that are not yet released, Mirrored
	// those of other routers, and Foreign the further requests that the engine reports.
	InFlight, Mirrored, Foreign    int
	IndexedBlocks, PredictedBlocks int
	// Leased counts the prompts that it has computed, and that their decoders may have yet to read.
	Leased int
	// HostBlocks and DiskBlocks are those of IndexedBlocks that are not on the device.
	HostBlocks, DiskBlocks int
	// SilentRanks lists the ranks that should publish events, have served
	// requests, and have published nothing. MismatchedRanks lists those whose
	// events keep failing to match the prompts sent to them, which points to a
	// wrong tokenizer or template. Both kinds are routed by prediction.
	SilentRanks, MismatchedRanks []uint32
	// PrefillTokensPerSecond and DecodeTokensPerSecond are the learned speeds
	// of one request of 4,096 tokens on an idle rank, or 0 before anything is learned.
	PrefillTokensPerSecond, DecodeTokensPerSecond float64
	// TransferTokensPerSecond is the learned speed at which it takes prompts from prefillers, or 0.
	TransferTokensPerSecond float64
	// Unpaired lists the decoders that have lately failed, again and again, to take the prompts that it computed.
	Unpaired []string
}

// Done reports whether the worker could leave with no loss to this router's requests.
func (s WorkerStatus) Done() bool { return s.InFlight == 0 && s.Leased == 0 }

// Status returns a snapshot of the worker.
func (w *Worker) Status() WorkerStatus {
	w.router.mu.Lock()
	defer w.router.mu.Unlock()
	status := WorkerStatus{Routable: w.standing.Routable, Cordoned: w.cordoned, InFlight: w.inFlight - w.mirrored, Mirrored: w.mirrored, Leased: w.leased}
	if w.removed {
		return status
	}
	status.Unpaired = w.unpaired()
	status.TransferTokensPerSecond = w.transferSpeed()
	for _, t := range w.ranks {
		status.Foreign += t.foreign
		status.IndexedBlocks += w.space.index.Blocks(t.indexed())
		host, disk := w.space.index.Offloaded(t.indexed())
		status.HostBlocks, status.DiskBlocks = status.HostBlocks+host, status.DiskBlocks+disk
		status.PredictedBlocks += w.space.predictions.Blocks(t.source)
		switch {
		case !w.config.Events || !t.blind() || t.late:
		case t.heard:
			status.MismatchedRanks = append(status.MismatchedRanks, t.source.Rank)
		default:
			status.SilentRanks = append(status.SilentRanks, t.source.Rank)
		}
		if m := t.speed; m.Samples > 0 {
			status.PrefillTokensPerSecond += typicalPrompt / (m.Prefill(0, typicalPrompt) * t.prefillPace.Factor * float64(len(w.ranks)))
			status.DecodeTokensPerSecond += 1 / (m.Time(speed.Usage{speed.PerStep: 1, speed.PerStepContext: typicalPrompt}) * t.decodePace.Factor * float64(len(w.ranks)))
		}
	}
	return status
}

package workload

import (
	"cmp"
	"maps"
	"slices"
)

// recorded is what a Recorder's line has beyond Mooncake's fields and the model.
type recorded struct {
	// recording stands for the key of the ids.
	recording string
	Fleet
	cachedTokens int
}

// parseRecorded returns nil for a line that no Recorder wrote, or an old one. Other tools mean other things by block_size.
func parseRecorded(object fields) (*recorded, error) {
	if !object.has("recording") || !object.has("tokens_per_id") {
		return nil, nil
	}
	r := &recorded{recording: object.id("recording")}
	for _, field := range []struct {
		name string
		into *int
		most int
	}{{"block_size", &r.BlockSize, maxTokens}, {"ranks", &r.Ranks, maxTokens}, {"cache_tokens", &r.CacheTokens, 1 << 40}, {"cached_tokens", &r.cachedTokens, maxTokens}} {
		if !object.has(field.name) {
			continue
		}
		x, err := number(object, field.name)
		if err == nil {
			*field.into, err = whole(field.name, x, 0, field.most)
		}
		if err != nil {
			return nil, err
		}
	}
	return r, nil
}

// takeFleet finds the fleet that served most of the recorded lines, and notes what changed while they were written.
func (s *Source) takeFleet(lines []line) {
	fleets, blockSizes, recordings := map[Fleet]int{}, map[int]bool{}, map[string]bool{}
	for _, l := range lines {
		if l.recorded == nil {
			recordings[""] = true
			continue
		}
		fleets[l.Fleet]++
		blockSizes[l.BlockSize], recordings[l.recording] = true, true
	}
	if len(fleets) == 0 {
		return
	}
	s.Fleet = slices.MaxFunc(slices.Collect(maps.Keys(fleets)), func(a, b Fleet) int {
		return cmp.Or(fleets[a]-fleets[b], a.Ranks-b.Ranks, a.CacheTokens-b.CacheTokens, a.BlockSize-b.BlockSize)
	})
	if len(recordings) > 1 {
		s.note("The trace joins %d recordings, from restarts or from several routers. They share no prefixes, and any pause between them counts as quiet time.", len(recordings))
	}
	if len(blockSizes) > 1 {
		s.note("The recording has the block sizes %v, which share no prefixes. The commonest fleet had %d.", slices.Sorted(maps.Keys(blockSizes)), s.BlockSize)
	} else if len(fleets) > 1 {
		s.note("The recorded fleet changed its size. Most often it had %d ranks.", s.Ranks)
	}
}

// findReplies sets Reply where the next turn repeats it. A recording has no ids for replies, but an engine
// caches them, so a turn that found more in a cache than the prompt before it has repeated that one's reply.
// A turn that found less than that prompt shows nothing, and is taken to do as most of the others.
func findReplies(t Trace, lines []line) {
	var repeated, dropped int
	continued, unsure := map[int]bool{}, map[int][]uint64{}
	for n, previous := range t.PreviousTurns() {
		if previous < 0 || continued[previous] || lines[n].recorded == nil || t[n].TokensPerID != t[previous].TokensPerID {
			continue
		}
		continued[previous] = true
		before, next := &t[previous], &t[n]
		// The last token of a reply is never computed.
		prompt, most := before.InputTokens/before.TokensPerID, min(before.InputTokens+before.OutputTokens-1, next.InputTokens)/before.TokensPerID
		switch found := lines[n].cachedTokens / before.TokensPerID; {
		case most <= prompt:
		case found > prompt:
			before.Reply = next.IDs[:min(found, most)]
			repeated++
		case found == prompt:
			dropped++
		default:
			unsure[previous] = next.IDs[:most]
		}
	}
	if repeated > dropped {
		for n, ids := range unsure {
			t[n].Reply = ids
		}
	}
}

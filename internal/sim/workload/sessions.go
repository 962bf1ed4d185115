package workload

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/zeebo/xxh3"
)

const (
	// joinedTokensPerID is the grain of a joined conversation, unless its first turn's ids need a finer one.
	joinedTokensPerID = 64
	maxJoinedIDs      = 1 << 26 // in all
)

// A turn is what a line says of its conversation.
type turn struct {
	// session is aiperf's session_id. Chat and parent are Bailian's ids.
	session, chat, parent string
	// untimed says that the line has no timestamp.
	untimed bool
}

// linkChats gives each of Bailian's lines, which are in order of time, the Conversation of its parent.
func linkChats(lines []line) {
	conversations := map[string]int32{}
	for i := range lines {
		if l := &lines[i]; l.turn != nil && l.chat != "" {
			l.Conversation = cmp.Or(conversations[l.parent], int32(i+1))
			conversations[l.chat] = l.Conversation
		}
	}
}

// joinSessions makes conversations of aiperf's sessions. Each of their lines has only its turn's new
// tokens, which the client sends after all earlier turns and replies. The lines are in the file's order.
func (s *Source) joinSessions(lines []line) error {
	var sessions [][]*line
	places := map[string]int{}
	for i := range lines {
		if l := &lines[i]; l.turn != nil && l.session != "" {
			if _, seen := places[l.session]; !seen {
				places[l.session], sessions = len(sessions), append(sessions, nil)
			}
			sessions[places[l.session]] = append(sessions[places[l.session]], l)
		}
	}
	// Other tools write whole prompts with a session_id. Theirs begin as the turn before did.
	var later, repeating, fresh int
	for n, turns := range sessions {
		if !slices.ContainsFunc(turns, func(l *line) bool { return l.untimed }) {
			slices.SortStableFunc(turns, func(a, b *line) int { return cmp.Compare(a.millis, b.millis) })
		}
		for i, l := range turns {
			if err := s.timeTurn(l, turns[:i]); err != nil {
				return fmt.Errorf("line %d: %w", l.number, err)
			}
			if i == 0 {
				continue
			}
			later++
			l.Conversation, turns[0].Conversation = -int32(n+1), -int32(n+1)
			switch before := turns[i-1]; {
			case len(l.IDs) == 0 || len(before.IDs) == 0:
			case l.IDs[0] == before.IDs[0]:
				repeating++
			case before.InputTokens >= before.TokensPerID: // A partial id changes as the text grows.
				fresh++
			}
		}
	}
	if later == 0 {
		return nil
	}
	if repeating > fresh {
		s.note("Lines with one session_id begin with the same hash_ids, so each is read as a whole prompt, and not as aiperf's new tokens of a turn.")
		return nil
	}
	s.note("As in aiperf, each line with a session_id has only its turn's new tokens: %s later turns are put after their sessions' earlier prompts and replies.", comma(later))
	room := maxJoinedIDs
	for _, turns := range sessions {
		if len(turns) == 1 {
			continue
		}
		if err := join(turns, &room); err != nil {
			return fmt.Errorf("line %d: session %.80q %w", turns[0].number, turns[0].session, err)
		}
	}
	return nil
}

// timeTurn gives a turn with no timestamp the earliest time at which it could be sent.
func (s *Source) timeTurn(l *line, earlier []*line) error {
	switch {
	case !l.untimed:
		l.Think = 0 // As in aiperf, a timestamp wins.
	case len(earlier) == 0:
		return errors.New("this session of aiperf's has no timestamp, so nothing says when it begins; give the first line of each session one, in milliseconds")
	default:
		// A microsecond keeps turns with no delay in order.
		l.millis, s.ClosedLoop = earlier[len(earlier)-1].millis+float64(l.Think+time.Microsecond)/float64(time.Millisecond), true
	}
	return nil
}

// join makes each turn's prompt the whole conversation so far. Only the first turn's ids can match another session's.
func join(turns []*line, room *int) error {
	first, grain, total := turns[0].Request, joinedTokensPerID, 0
	for len(first.IDs) > 0 && first.TokensPerID%grain != 0 {
		grain /= 2
	}
	for _, l := range turns {
		total += l.InputTokens + l.OutputTokens
	}
	if *room -= idsFor(total, grain); total > maxTokens || *room < 0 {
		return fmt.Errorf("adds up to %s tokens, which is more than can be simulated", comma(total))
	}
	ids, own := make([]uint64, idsFor(total, grain)), xxh3.HashString(turns[0].session)
	for i := range ids {
		if ids[i] = combine(own, uint64(i)); (i+1)*grain <= min(first.InputTokens, len(first.IDs)*first.TokensPerID) {
			ids[i] = combine(first.IDs[i*grain/first.TokensPerID], uint64(i))
		}
	}
	history := 0
	for _, l := range turns {
		l.InputTokens += history
		history = l.InputTokens + l.OutputTokens
		l.TokensPerID, l.IDs = grain, slices.Clip(ids[:idsFor(l.InputTokens, grain)])
		if history/grain*grain > l.InputTokens {
			l.Reply = ids[:history/grain]
		}
	}
	return nil
}

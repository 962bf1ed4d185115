package roster

import (
	"context"
	"errors"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// filesTimeout bounds one answer. An agent that is still downloading is asked again later.
const filesTimeout = 10 * time.Second

// Agents returns what reaches a worker's agent for its engine's tokenizer.
func Agents(b *bus.Bus) func(worker string) catalog.Agent {
	return func(worker string) catalog.Agent { return agentFiles{b, worker} }
}

type agentFiles struct {
	bus    *bus.Bus
	worker string
}

func (a agentFiles) ask(ctx context.Context, query wire.FilesQuery) (answer wire.FilesAnswer, err error) {
	ctx, cancel := context.WithTimeout(ctx, filesTimeout)
	defer cancel()
	reply, err := a.bus.Request(ctx, a.bus.Subject(wire.FilesSubject, bus.Token(a.worker)), query.Append(nil))
	if errors.Is(err, bus.ErrNobody) {
		return answer, errors.New("it does not answer, and may be of an older release")
	}
	if err == nil {
		err = answer.Decode(reply)
	}
	if err == nil && answer.Problem != "" {
		err = errors.New(answer.Problem)
	}
	return answer, err
}

func (a agentFiles) Digest(ctx context.Context) (prompt.Digest, error) {
	answer, err := a.ask(ctx, wire.FilesQuery{})
	return answer.Digest, err
}

func (a agentFiles) Files(ctx context.Context, digest prompt.Digest) (prompt.Files, error) {
	var archive []byte
	for {
		answer, err := a.ask(ctx, wire.FilesQuery{Digest: digest, Offset: len(archive)})
		if err != nil {
			return nil, err
		}
		if answer.Digest != digest || len(answer.Piece) == 0 {
			return nil, errors.New("the files changed while they were being fetched")
		}
		if archive = append(archive, answer.Piece...); len(archive) >= answer.Size {
			return wire.Unpack(archive, digest)
		}
	}
}

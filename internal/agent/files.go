package agent

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/prompt"
)

const (
	// readTimeout bounds a reading of the files, which may be a download.
	readTimeout = 2 * time.Minute
	// archiveLife is how long an archive stays in memory after its last piece was asked for.
	archiveLife = 30 * time.Second
)

// A lender hands routers the files of the engine's tokenizer, which may be on a volume that only this machine has.
type lender struct {
	source func() string // The folder or hub name.

	mu      sync.Mutex
	digest  prompt.Digest
	archive []byte // Nil unless a router is fetching it.
	expiry  *time.Timer
}

// lend answers routers until the bus closes.
func (a *Agent) lend(ctx context.Context) error {
	l := &lender{source: func() (source string) {
		a.publisher.Read(func(*Reporter) { source = cmp.Or(a.config.Tokenizer, a.description.Info.Tokenizer) })
		return source
	}}
	var warn sync.Once
	_, err := a.bus.Subscribe(a.bus.Subject(wire.FilesSubject, bus.Token(a.config.Worker.ID)), func(m bus.Message) error {
		var query wire.FilesQuery
		if err := query.Decode(m.Payload); err != nil || m.Reply == "" {
			return err
		}
		answer, err := l.answer(ctx, query)
		if err != nil {
			answer.Problem = err.Error()
			warn.Do(func() {
				a.config.Log.Warn("cannot hand routers the engine's tokenizer; give --tokenizer its folder", "error", err)
			})
		}
		_ = a.bus.Publish(m.Reply, answer.Append(nil)) // The router asks again.
		return nil
	})
	return err
}

func (l *lender) answer(ctx context.Context, query wire.FilesQuery) (wire.FilesAnswer, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if query.Digest == (prompt.Digest{}) {
		files, err := l.read(ctx)
		return wire.FilesAnswer{Digest: files.Digest()}, err
	}
	if l.archive == nil || l.digest != query.Digest {
		files, err := l.read(ctx)
		if err != nil {
			return wire.FilesAnswer{}, err
		}
		l.archive, err = wire.Pack(files)
		if err != nil {
			return wire.FilesAnswer{}, err
		}
		l.digest = files.Digest()
	}
	if l.expiry != nil {
		l.expiry.Stop()
	}
	l.expiry = time.AfterFunc(archiveLife, l.forget)
	rest := l.archive[min(query.Offset, len(l.archive)):]
	return wire.FilesAnswer{Digest: l.digest, Size: len(l.archive), Piece: rest[:min(len(rest), wire.MaxPiece)]}, nil
}

func (l *lender) read(ctx context.Context) (prompt.Files, error) {
	source := l.source()
	if source == "" {
		return nil, errors.New("the engine names no tokenizer")
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	return prompt.ReadFiles(ctx, source)
}

func (l *lender) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.archive = nil
}

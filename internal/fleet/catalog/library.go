package catalog

import (
	"context"
	"errors"
	"maps"
	"runtime/debug"
	"sync"
	"time"
	"weak"

	"golang.org/x/sync/singleflight"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/hub"
)

// hubMemory is how long what a hub said of a model serves every worker that names it.
const hubMemory = 15 * time.Second

// An Agent hands over the files of its engine's tokenizer.
type Agent interface {
	// Digest names the files as they are now.
	Digest(ctx context.Context) (prompt.Digest, error)
	Files(ctx context.Context, digest prompt.Digest) (prompt.Files, error)
}

// A passingError is a failure that a later try may not meet.
type passingError struct{ error }

func (e passingError) Unwrap() error { return e.error }

// A volume is a tokenizer that has been loaded.
type volume struct {
	codec  *prompt.Codec
	digest prompt.Digest
}

// A library loads each set of files once, however many workers run it, and holds it for as long as any does.
type library struct {
	flights singleflight.Group

	mu     sync.Mutex
	codecs map[prompt.Digest]weak.Pointer[prompt.Codec]
	asked  map[string]hubAnswer
}

type hubAnswer struct {
	at     time.Time
	digest prompt.Digest
	err    error
}

func newLibrary() *library {
	return &library{codecs: map[prompt.Digest]weak.Pointer[prompt.Codec]{}, asked: map[string]hubAnswer{}}
}

// once shares a load among those who ask for it while it runs.
func (l *library) once(key string, load func() (volume, error)) (volume, error) {
	found, err, _ := l.flights.Do(key, func() (any, error) { return load() })
	return found.(volume), err
}

// read loads the tokenizer in a folder, as it is now, or on the hub.
func (l *library) read(ctx context.Context, source string) (volume, error) {
	return l.once("source "+source, func() (found volume, err error) {
		onHub := !prompt.IsPath(source)
		if onHub {
			if found, err = l.recall(source); found.codec != nil || err != nil {
				return found, err
			}
			defer func() { l.remember(source, hubAnswer{time.Now(), found.digest, err}) }()
		}
		files, err := prompt.ReadFiles(ctx, source)
		if err != nil && onHub && !errors.Is(err, hub.ErrNotFound) {
			return volume{}, passingError{err}
		} else if err != nil {
			return volume{}, err
		}
		return l.load(files.Digest(), func() (prompt.Files, error) { return files, nil })
	})
}

func (l *library) recall(source string) (volume, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.asked, func(_ string, a hubAnswer) bool { return time.Since(a.at) > hubMemory })
	a := l.asked[source]
	return volume{l.codecs[a.digest].Value(), a.digest}, a.err
}

func (l *library) remember(source string, answer hubAnswer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.asked[source] = answer
}

// fetch loads an agent's tokenizer. The files cross the bus only if they are new here.
func (l *library) fetch(ctx context.Context, agent Agent) (volume, error) {
	digest, err := agent.Digest(ctx)
	if err != nil {
		return volume{}, passingError{err}
	}
	return l.load(digest, func() (prompt.Files, error) {
		files, err := agent.Files(ctx, digest)
		if err != nil {
			return nil, passingError{err}
		}
		return files, nil
	})
}

func (l *library) load(digest prompt.Digest, get func() (prompt.Files, error)) (volume, error) {
	return l.once("files "+string(digest[:]), func() (volume, error) {
		l.mu.Lock()
		maps.DeleteFunc(l.codecs, func(_ prompt.Digest, codec weak.Pointer[prompt.Codec]) bool { return codec.Value() == nil })
		codec := l.codecs[digest].Value()
		l.mu.Unlock()
		if codec != nil {
			return volume{codec, digest}, nil
		}
		files, err := get()
		if err == nil {
			codec, err = files.Codec()
		}
		if err != nil {
			return volume{}, err
		}
		debug.FreeOSMemory() // Loading needs several times what the tokenizer keeps.
		l.mu.Lock()
		defer l.mu.Unlock()
		l.codecs[digest] = weak.Make(codec)
		return volume{codec, digest}, nil
	})
}

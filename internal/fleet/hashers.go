package fleet

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/hub"
	"github.com/stoker-llm/stoker/internal/route"
)

// A download that fails is tried again after pauses that double between these.
const firstDownloadPause, lastDownloadPause = 15 * time.Second, time.Hour

func (f *Fleet) newHasher(base string, kind engine.Kind) *prompt.Hasher {
	post := func(ctx context.Context, path string, body []byte) (int, []byte, error) {
		servers := f.catalog.Load().servers[base]
		if len(servers) == 0 {
			return 0, nil, route.ErrNoWorker
		}
		return servers[rand.IntN(len(servers))].client.Post(ctx, path, body)
	}
	return prompt.NewHasher(prompt.HasherConfig{Model: base, Remote: kind.Remote(post), Cache: f.cache, Log: f.Log})
}

// Hasher returns what hashes a base model's prompts, or nil.
func (f *Fleet) Hasher(base string) *prompt.Hasher { return f.catalog.Load().hashers[base] }

// CompareTokens is hasher.Compare with this worker's engine.
func (w *Worker) CompareTokens(ctx context.Context, hasher *prompt.Hasher) (_ prompt.Difference, compared bool) {
	return hasher.Compare(ctx, w.Kind().Remote(w.client.Post))
}

// BaseModels returns the one set of weights that the worker runs, or each of several.
func (s *Status) BaseModels() []string {
	if base := baseModel(s.Info); base != "" {
		return []string{base}
	}
	return s.Models
}

// findCodec gives a hasher the tokenizer that the operator chose under any of
// the model's names, or else the one that its engine named.
func (f *Fleet) findCodec(hasher *prompt.Hasher, base string, names []string, source string) {
	codec := f.Codecs[""]
	for _, name := range slices.Backward(names) {
		codec = cmp.Or(f.Codecs[name], codec)
	}
	if codec == nil {
		codec = f.loadCodec(base, source)
	}
	if codec != nil {
		hasher.Adopt(f.ctx, codec)
	}
}

// loadCodec returns nil when the source has no tokenizer to give.
func (f *Fleet) loadCodec(base, source string) *prompt.Codec {
	for pause := firstDownloadPause; ; pause *= 2 {
		err := errors.New("the engine names none")
		if source != "" {
			var codec *prompt.Codec
			if codec, err = prompt.Load(f.ctx, source); err == nil {
				debug.FreeOSMemory() // Loading needs several times what the tokenizer keeps.
				return codec
			}
		}
		if pause == firstDownloadPause && f.ctx.Err() == nil {
			f.Log.Warn("no local tokenizer, so prompts are tokenized by the engine or matched by their text; name one with --tokenizer", "model", base, "error", err)
		}
		if source == "" || prompt.IsPath(source) || errors.Is(err, hub.ErrNotFound) || pause > lastDownloadPause || !sleep(f.ctx, pause, nil) {
			return nil
		}
	}
}

// reportUnusedCodecs names, once each, the models that have a tokenizer and no
// worker. The caller holds the lock.
func (f *Fleet) reportUnusedCodecs(c *catalog) {
	for name := range f.Codecs {
		if name != "" && c.names[name] == nil && !f.unusedCodecs[name] {
			f.unusedCodecs[name] = true
			f.Log.Warn("--tokenizer names a model that no worker serves", "model", name)
		}
	}
}

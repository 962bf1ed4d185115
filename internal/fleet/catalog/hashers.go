package catalog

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
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A download that fails is tried again after pauses that double between these.
const firstDownloadPause, lastDownloadPause = 15 * time.Second, time.Hour

func (c *Catalog) newHasher(base string, kind engine.Kind) *prompt.Hasher {
	post := func(ctx context.Context, path string, body []byte) (int, []byte, error) {
		servers := c.Servers(base)
		if len(servers) == 0 {
			return 0, nil, route.ErrNoWorker
		}
		return servers[rand.IntN(len(servers))].Post(ctx, path, body)
	}
	return prompt.NewHasher(prompt.HasherConfig{Model: base, Remote: kind.Remote(post), Cache: c.cache, Log: c.config.Log})
}

// findCodec gives a hasher the tokenizer that the operator chose under any of
// the model's names, or else the one that its engine named.
func (c *Catalog) findCodec(hasher *prompt.Hasher, base string, names []string, source string) {
	codec := c.config.Codecs[""]
	for _, name := range slices.Backward(names) {
		codec = cmp.Or(c.config.Codecs[name], codec)
	}
	if codec == nil {
		codec = c.loadCodec(base, source)
	}
	if codec != nil {
		hasher.Adopt(c.ctx, codec)
	}
}

// loadCodec returns nil when the source has no tokenizer to give.
func (c *Catalog) loadCodec(base, source string) *prompt.Codec {
	for wait := firstDownloadPause; ; wait *= 2 {
		err := errors.New("the engine names none")
		if source != "" {
			var codec *prompt.Codec
			if codec, err = prompt.Load(c.ctx, source); err == nil {
				debug.FreeOSMemory() // Loading needs several times what the tokenizer keeps.
				return codec
			}
		}
		if wait == firstDownloadPause && c.ctx.Err() == nil {
			c.config.Log.Warn("no local tokenizer, so prompts are tokenized by the engine or matched by their text; name one with --tokenizer", "model", base, "error", err)
		}
		if source == "" || prompt.IsPath(source) || errors.Is(err, hub.ErrNotFound) || wait > lastDownloadPause || !pause.For(c.ctx, wait) {
			return nil
		}
	}
}

// reportUnusedCodecs names, once each, the models that have a tokenizer and no
// worker.
func (c *Catalog) reportUnusedCodecs(s *snapshot) {
	for name := range c.config.Codecs {
		if name != "" && s.names[name] == nil && !c.unusedCodecs[name] {
			c.unusedCodecs[name] = true
			c.config.Log.Warn("--tokenizer names a model that no worker serves", "model", name)
		}
	}
}

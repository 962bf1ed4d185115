package prompt

import (
	"sync"

	"github.com/stoker-llm/stoker/kv"
)

// maxImages bounds the images whose lengths are remembered. The half that was used longest ago is forgotten together.
const maxImages = 1 << 16

// An image is the place of an image, a sound or a video in a prompt.
type image struct {
	id    uint64
	start int // The number of tokens before its stand-ins.
}

// appendImages appends the images of tokens, which follow so many others.
func appendImages(dst []image, tokens []uint32, before int) []image {
	for i := 0; i+1 < len(tokens); i++ {
		if IsMedia(tokens[i]) {
			dst = append(dst, image{uint64(tokens[i])<<32 | uint64(tokens[i+1]), before + i})
			i += mediaTokens - 1
		}
	}
	return dst
}

// Unhashed is the part of an image's tokens that its stand-ins do not cover.
// A cache that holds the first After blocks holds them too.
type Unhashed struct{ After, Tokens int }

// imageLengths learns from engines' counts how many tokens each image makes. Stand-ins
// keep their number, so that a conversation's hashes do not change once it is known.
type imageLengths struct {
	mu           sync.Mutex
	newer, older map[uint64]int
	usual        int // A running mean, which stands for an image not seen before.
}

// stretch gives the images of b their lengths.
func (l *imageLengths) stretch(b *Blocks, layout kv.Hasher) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, image := range b.images {
		tokens, known := l.get(image.id)
		if !known {
			tokens = l.usual
		}
		if extra := tokens - mediaTokens; extra > 0 {
			b.Tokens += extra
			b.Unhashed = append(b.Unhashed, Unhashed{image.start/layout.BlockSize + 1, extra})
		}
	}
}

// learn takes the tokens that a prompt's images made together, and shares what the known ones leave among the rest.
func (l *imageLengths) learn(images []image, tokens int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var unknown []uint64
	for _, image := range images {
		if length, known := l.get(image.id); known {
			tokens -= length
		} else {
			unknown = append(unknown, image.id)
		}
	}
	if len(unknown) == 0 {
		return
	}
	each := max(tokens/len(unknown), 0)
	for _, id := range unknown {
		l.put(id, each)
	}
	if l.usual == 0 {
		l.usual = each
	}
	l.usual += (each - l.usual) / 8
}

func (l *imageLengths) get(id uint64) (tokens int, known bool) {
	if tokens, known = l.newer[id]; known {
		return tokens, true
	}
	if tokens, known = l.older[id]; known {
		l.put(id, tokens)
	}
	return tokens, known
}

func (l *imageLengths) put(id uint64, tokens int) {
	if l.newer == nil || len(l.newer) == maxImages/2 {
		l.newer, l.older = map[uint64]int{}, l.newer
	}
	l.newer[id] = tokens
}

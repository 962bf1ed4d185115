package prompt

import (
	"context"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"
)

func noEvents() (int, bool) { return 0, false }

func TestOneSlowCallDegradesThatRequestAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, func(ctx context.Context, r *Request) (Answer, error) {
			if len(r.body.Raw()) > longRequestBytes {
				return hang(ctx, r)
			}
			return engineWith(builtInCodec())(ctx, r)
		})
		long := chatOf(say("user", words(rand.New(rand.NewPCG(1, 1)), 20_000)))
		for range 2 * maxFailures {
			g.expect(long, Bytes, false)
			g.expect(secretChat(), Engine, true)
		}
	})
}

func TestACountIsUnsureOnceTheEngineHasCountedFewer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, func(context.Context, *Request) (Answer, error) { return Answer{}, ErrNoRemote })
		g.adopt(builtInCodec())
		b := g.expect(secretChat(), Local, false)
		b.Receipt.Served(b.Tokens, noEvents)
		g.expect(secretChat(), Local, true).Receipt.Served(b.Tokens-1, noEvents)
		for range agreementsToRecover {
			g.expect(secretChat(), Local, false).Receipt.Served(b.Tokens, noEvents)
		}
		g.expect(secretChat(), Local, true)
	})
}

func TestAnAgreementOnOurOwnReadingDoesNotMakeACountSure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls []string
		g := newRig(t, VLLMRemote(fakeRoutes(&calls, "/tokenize"), Rules{}))
		g.adopt(builtInCodec())
		g.expect(must(parse(Messages, sameChat[Messages])), Local, false)
		g.expect(must(parse(Completion, `{"prompt":"a"}`)), Local, true)
	})
}

func TestHashesAreDoubtedWhileTheEngineCountsOrStoresOthers(t *testing.T) {
	for name, c := range map[string]struct {
		extra, stored int
		doubted       bool
	}{
		"a longer prompt":    {extra: tailTokens + 1, stored: 1000, doubted: true},
		"other blocks":       {stored: 1, doubted: true},
		"another end":        {extra: tailTokens, stored: 1000},
		"no events for them": {},
	} {
		synctest.Test(t, func(t *testing.T) {
			g := newRig(t, engineWith(builtInCodec()))
			g.adopt(builtInCodec())
			serve := func(times, extra, stored int) Blocks {
				for range times {
					b := g.expect(secretChat(), Local, true)
					b.Receipt.Served(b.Tokens+extra, func() (int, bool) { return stored, true })
					time.Sleep(longestPause)
				}
				return g.expect(secretChat(), Local, true)
			}
			if b := serve(strikesToDoubt+1, c.extra, c.stored); (b.Exact < len(b.Hashes)) != c.doubted || (g.Served()[Unconfirmed] > 0) != c.doubted {
				t.Errorf("%s: %d of %d blocks are exact, and the faults are %v", name, b.Exact, len(b.Hashes), g.Served())
			}
			if b := serve(agreementsToRecover, 0, 1000); b.Exact < len(b.Hashes) {
				t.Errorf("%s: the doubt has not lifted", name)
			}
		})
	}
}

func TestAnImagesLengthIsLearnedWithoutChangingItsHashes(t *testing.T) {
	h := localHasher(builtInCodec(), NewCache(0))
	blocks := func(image string) Blocks { return h.Blocks(t.Context(), imageChat(image), sixteens) }
	photo, icon := blocks("AAAA"), blocks("BBBB")
	photo.Receipt.Served(photo.Tokens+8000, noEvents)
	icon.Receipt.Served(icon.Tokens+100, noEvents)
	again := blocks("AAAA")
	if again.Tokens != photo.Tokens+8000 || blocks("BBBB").Tokens != icon.Tokens+100 || again.Counted() || shared(again.Hashes, photo.Hashes) != len(photo.Hashes) {
		t.Errorf("%d tokens became %d, and %d became %d", photo.Tokens, again.Tokens, icon.Tokens, blocks("BBBB").Tokens)
	}
	if unseen := blocks("CCCC").Tokens - photo.Tokens; unseen <= 100 || unseen >= 8000 {
		t.Errorf("an image not seen before adds %d tokens", unseen)
	}
	for i := range 2 * maxImages {
		h.images.learn([]image{{id: uint64(i)}}, 1)
	}
	if n := len(h.images.newer) + len(h.images.older); n > maxImages {
		t.Errorf("%d images are remembered", n)
	}
}

func TestATokenizeRouteThatSkipsHarmonyIsNotBelieved(t *testing.T) {
	codec := loaded(t, gptOSS.folder(t))
	synctest.Test(t, func(t *testing.T) {
		var calls []string
		g := newRig(t, VLLMRemote(fakeRoutes(&calls, "/tokenize"), Rules{}))
		g.adopt(codec)
		g.expect(secretChat(), Local, false)
		g.expect(must(parse(Chat, `{"reasoning_effort":"extreme",`+sameChat[Chat][1:])), Bytes, false)
	})
}

func TestARareMiscountPutsNothingInDoubt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, random := newRig(t, engineWith(builtInCodec())), rand.New(rand.NewPCG(1, 1))
		g.adopt(builtInCodec())
		for range 4000 {
			b, extra := g.Blocks(t.Context(), secretChat(), sixteens), 0
			if random.IntN(200) == 0 {
				extra = 100
			}
			b.Receipt.Served(b.Tokens+extra, noEvents)
			time.Sleep(5 * time.Millisecond)
		}
		if served := g.Served(); served[Unconfirmed] > 0 {
			t.Errorf("the faults are %v", served)
		}
	})
}

package kv

import (
	"slices"
	"strings"
	"testing"

	"github.com/zeebo/xxh3"
)

func count(from, to uint32) (tokens []uint32) {
	for token := from; token <= to; token++ {
		tokens = append(tokens, token)
	}
	return tokens
}

// The expected values come from dynamo-kv-router 1.6.1.
func TestHashesEqualDynamos(t *testing.T) {
	for _, c := range []struct {
		name   string
		hasher Hasher
		tokens []uint32
		local  []LocalHash
		last   SequenceHash
	}{
		{"plain", Hasher{BlockSize: 4}, count(1, 10), []LocalHash{14643705804678351452, 16777012769546811212}, 4945711292740353085},
		{"adapter", Hasher{BlockSize: 4, Adapter: "adapter-a"}, count(1, 10), []LocalHash{11381080598872079209, 5698110331184095209}, 17518568667535815909},
		{"salt", Hasher{BlockSize: 4, Salt: "tenant-1"}, count(1, 10), []LocalHash{12236259103925738072, 16244233118725531467}, 10698633946847767502},
		{"both", Hasher{BlockSize: 4, Adapter: "adapter-a", Salt: "tenant-1"}, count(1, 10), []LocalHash{5419529179100330851, 8208374588024910845}, 17491403834204085147},
		{"eagle", Hasher{BlockSize: 4, Eagle: true}, count(1, 10), []LocalHash{1914873892905420881, 1929047464662796003}, 13136491855314414045},
		{"size 16", Hasher{BlockSize: 16}, count(0, 31), []LocalHash{15310707395893867146, 15292316782987903195}, 13769157705258532664},
		{"size 64", Hasher{BlockSize: 64}, count(0, 63), []LocalHash{3480597578098033343}, 3480597578098033343},
		{"size 64 with adapter", Hasher{BlockSize: 64, Adapter: "adapter-a"}, count(0, 63), []LocalHash{789237278557224185}, 789237278557224185},
	} {
		t.Run(c.name, func(t *testing.T) {
			local := c.hasher.Append(nil, c.tokens)
			if !slices.Equal(local, c.local) {
				t.Fatalf("local hashes = %v, want %v", local, c.local)
			}
			if sequence := AppendSequence(nil, local); sequence[len(sequence)-1] != c.last {
				t.Errorf("sequence hashes = %v, want %d last", sequence, c.last)
			}
		})
	}
}

func TestImagesEqualDynamos(t *testing.T) {
	h, tokens := Hasher{BlockSize: 4}, count(1, 10)
	first := h.Block(tokens[:4], 42, 7)
	if first != 6295130183325757331 {
		t.Errorf("block with images = %d", first)
	}
	if got := SequenceHash(first).Next(h.Block(tokens[4:8])); got != 8336207648877405278 {
		t.Errorf("sequence hash after it = %d", got)
	}
	if !slices.Equal(tokens, count(1, 10)) {
		t.Errorf("hashing changed the tokens to %v", tokens)
	}
}

func TestHashImage(t *testing.T) {
	if got := HashImage("00000000000000fF" + strings.Repeat("a", 48)); got != 255 {
		t.Errorf("a digest gave %d, want its first 64 bits", got)
	}
	for _, id := range []string{"cat.png", strings.Repeat("a", 63) + "g", strings.Repeat("\x10", 64)} {
		if got := HashImage(id); uint64(got) != xxh3.HashString(id) {
			t.Errorf("HashImage(%q) = %d, want its XXH3", id, got)
		}
	}
}

func TestAppendSaltedOnce(t *testing.T) {
	for _, eagle := range []bool{false, true} {
		plain, salted := Hasher{BlockSize: 4, Eagle: eagle}, Hasher{BlockSize: 4, Eagle: eagle, Salt: "a"}
		for n := range uint32(14) {
			tokens := count(1, n)
			want := plain.Append(nil, tokens)
			if len(want) > 0 {
				want[0] = salted.Append(nil, tokens)[0]
			}
			if got := salted.AppendSaltedOnce(nil, tokens); !slices.Equal(got, want) {
				t.Errorf("eagle %v, %d tokens: got %v, want %v", eagle, n, got, want)
			}
		}
	}
}

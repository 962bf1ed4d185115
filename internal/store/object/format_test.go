package object

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stoker-llm/stoker/internal/store"
)

var writeFixture = flag.String("write-fixture", "", "a folder in which TestWriteFixture leaves objects of the current version")

// The fixture holds the first 11 blocks of a prompt, of 100 bytes each.
const fixtureBlocks, fixtureBlockBytes = 11, 100

func objectOf(space store.Space, s span, chain []store.Block) []byte {
	var entries []store.Entry
	var blocks [][]byte
	for _, b := range chain[s.first:s.end] {
		entries, blocks = append(entries, store.Entry{Block: b}), append(blocks, contents(b.Key, int(space.BlockBytes)))
	}
	return encode(space, s, entries, blocks)
}

func TestWriteFixture(t *testing.T) {
	if *writeFixture == "" {
		t.Skip("needs -write-fixture")
	}
	space, chain := store.Space{Namespace: fingerprint(store.Key(digest("model"))), BlockBytes: fixtureBlockBytes}, prompt("", fixtureBlocks, fixtureBlocks)
	for _, s := range cut(space, len(chain)) {
		path := filepath.Join(*writeFixture, nameOf(space, chain[s.end-1].Key))
		equal(t, "the error", errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, objectOf(space, s, chain), 0o644)), nil)
	}
}

// Never rewrite this fixture: buckets hold such objects.
func format1IsReadFromABucket(t *testing.T, s site) {
	files := os.DirFS("testdata/format-1")
	for _, name := range must(fs.Glob(files, "v1/*/*")) {
		s.server.Put(t, s.prefix+"/"+name, must(fs.ReadFile(files, name)))
	}
	m := boot(t, s.url, store.Config{HostBytes: 1 << 20}).connect("model", fixtureBlockBytes).ready()
	m.want(prompt("", 20, 20), fixtureBlocks)
}

func TestCut(t *testing.T) {
	for _, c := range []struct {
		blockBytes uint32
		blocks     int
		want       string
	}{
		{4096, 0, "[]"},
		{4096, 30, "[{0 16} {16 24} {24 28} {28 30}]"},
		{4096, 129, "[{0 64} {64 128} {128 129}]"},
		{2359296, 5, "[{0 2} {2 4} {4 5}]"},
		{1 << 20, 9, "[{0 8} {8 9}]"},
		{1 << 30, 2, "[{0 1} {1 2}]"},
	} {
		equal(t, fmt.Sprint(c), fmt.Sprint(cut(store.Space{BlockBytes: c.blockBytes}, c.blocks)), c.want)
	}
}

// Whatever part of a written prefix is stored, a longer prompt finds exactly the objects of the rest.
func TestCoverFindsWhatCutWrote(t *testing.T) {
	space, keys := store.Space{BlockBytes: 1 << 19}, keysOf(prompt("", 60, 60))
	for written := range 50 {
		objects := cut(space, written)
		exists := func(key store.Key) bool {
			return slices.ContainsFunc(objects, func(s span) bool { return keys[s.end-1] == key })
		}
		for stored := range written + 2 {
			want := slices.DeleteFunc(slices.Clone(objects), func(s span) bool { return s.end <= stored })
			if got := cover(space, keys, stored, exists); !slices.Equal(got, want) {
				t.Fatalf("with %d blocks written and %d stored: got %v, want %v", written, stored, got, want)
			}
		}
	}
}

// readBack fails the test if an object gives a block that is not the chain's, and returns how many it gives.
func readBack(t *testing.T, data []byte, size int64, space store.Space, s span, chain []store.Block) (blocks int) {
	d, err := decode(bytes.NewReader(data), size, space, s, keysOf(chain))
	for ; err == nil && blocks < s.blocks(); blocks++ {
		buffer, want := make([]byte, space.BlockBytes), chain[s.first+blocks]
		var got store.Entry
		if got, err = d.read(s.first+blocks, buffer); err != nil {
			break
		}
		if got.Block != want || !bytes.Equal(buffer, contents(want.Key, len(buffer))) {
			t.Fatalf("block %d is wrong", blocks)
		}
	}
	return blocks
}

func TestEveryByteIsChecked(t *testing.T) {
	space, s, chain := store.Space{Namespace: 7, BlockBytes: 20}, span{4, 6}, prompt("", 6, 6)
	data := objectOf(space, s, chain)
	equal(t, "blocks of a sound object", readBack(t, data, int64(len(data)), space, s, chain), 2)
	equal(t, "blocks for another namespace", readBack(t, data, -1, store.Space{Namespace: 8, BlockBytes: 20}, s, chain), 0)
	for i := range data {
		spoiled := slices.Clone(data)
		spoiled[i] ^= 0x10
		if readBack(t, spoiled, -1, space, s, chain) == 2 || readBack(t, data[:i], -1, space, s, chain) == 2 {
			t.Errorf("a change or a cut at byte %d passes", i)
		}
	}
}

func FuzzDecode(f *testing.F) {
	space, s, chain := store.Space{Namespace: 7, BlockBytes: 20}, span{4, 6}, prompt("", 6, 6)
	f.Add(objectOf(space, s, chain), true)
	f.Add(objectOf(space, s, prompt("other", 0, 6)), false)
	f.Add(laterVersion(objectOf(space, s, chain)), true)
	f.Fuzz(func(t *testing.T, data []byte, sized bool) {
		size := int64(-1)
		if sized {
			size = int64(len(data))
		}
		readBack(t, data, size, space, s, chain)
	})
}

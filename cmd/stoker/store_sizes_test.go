package main

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/store/disk"
)

func TestTheHostTierRespectsTheMemoryLimit(t *testing.T) {
	for _, c := range []struct {
		given byteSize
		limit uint64
		want  byteSize
		log   string
	}{
		{0, 0, 4 << 30, ""},
		{0, 64 << 30, 4 << 30, ""},
		{0, 8 << 30, 4 << 30, ""},
		{0, 1 << 30, 512 << 20, `INFO msg="the host tier takes half`},
		{3 << 30, 4 << 30, 3 << 30, ""},
		{32 << 30, 0, 32 << 30, ""},
		{32 << 30, 4 << 30, 32 << 30, `WARN msg="--host-size is over`},
	} {
		var log strings.Builder
		got := hostSize(c.given, c.limit, slog.New(slog.NewTextHandler(&log, nil)))
		if got != c.want || !strings.Contains(log.String(), c.log) || c.log == "" && log.Len() > 0 {
			t.Errorf("%+v: got %d, and the log %q", c, got, log.String())
		}
	}
}

func TestTheDefaultDiskSizeCutsNoFile(t *testing.T) {
	dir := t.TempDir()
	size := func(given byteSize) byteSize {
		size, err := diskSize(given, dir, slog.New(slog.DiscardHandler))
		if err != nil {
			t.Fatal(err)
		}
		return size
	}
	if got := size(0); got != defaultDiskSize {
		t.Errorf("an empty folder gets %d", got)
	}
	const held = 20 << 30
	path := filepath.Join(dir, disk.DataName)
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Truncate(path, held); err != nil { // The file is sparse.
		t.Fatal(err)
	}
	// More pages than the file has would let it grow at each restart.
	if got := disk.PagesWithin(int64(size(0))); got != held/disk.PageSize {
		t.Errorf("a file of %d pages gets %d", held/disk.PageSize, got)
	}
	if got := size(1 << 30); got != 1<<30 {
		t.Errorf("--disk-size 1GiB gives %d", got)
	}
}

package disk

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// reopen writes a catalog and eight pages, and returns the first byte of each key that Open finds.
func reopen(t *testing.T, dir string, header []byte, records ...Record) (keys []byte, err error) {
	t.Helper()
	for _, r := range records {
		header = append(header, r.encode()...)
	}
	for name, data := range map[string][]byte{CatalogName: header, DataName: make([]byte, 8*PageSize)} {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	folder, err := LockFolder(dir)
	if err != nil {
		t.Fatal(err)
	}
	v, found, err := Open(folder, 16)
	if err != nil {
		return nil, err
	}
	for _, r := range found {
		keys = append(keys, r.Key[0])
	}
	return keys, v.Close()
}

func TestOpenKeepsTheNewestRecordOfAPage(t *testing.T) {
	record := func(key byte, serial uint64, page, size uint32) Record {
		return Record{Key: [16]byte{key}, serial: serial, Place: Place{Page: page, Size: size}}
	}
	keys, err := reopen(t, t.TempDir(), header(),
		record('a', 9, 1, 1),
		record('b', 2, 0, PageSize+1), // Its second page went to a.
		record('c', 3, 2, PageSize),
		record('d', 4, 7, PageSize+1), // It ends beyond the file.
		record('e', 5, MaxPages, 1<<32-1),
		record('f', 6, 5, 0))
	if string(keys) != "ca" || err != nil {
		t.Errorf("got %q and %v, want c and then a", keys, err)
	}
}

func TestAnotherVersionIsRefusedUntouched(t *testing.T) {
	dir, newer := t.TempDir(), header()
	newer[8] = version + 1
	seal(newer)
	_, err := reopen(t, dir, newer)
	if err == nil || !strings.Contains(err.Error(), "disk format 2") {
		t.Errorf("got %v", err)
	}
	if after, _ := os.ReadFile(filepath.Join(dir, CatalogName)); !bytes.Equal(after, newer) {
		t.Error("the catalog was changed")
	}
	if _, err := reopen(t, dir, header()); err != nil {
		t.Errorf("after a refusal: %v", err)
	}
}

func TestPagesWithin(t *testing.T) {
	for _, size := range []int64{0, PageSize, 1 << 20, 1<<30 + 1, 1 << 60} {
		pages := PagesWithin(size)
		if used := int64(pages)*PageSize + slotOffset(pages); pages > 0 && used > size {
			t.Errorf("%d pages take %d bytes, over %d", pages, used, size)
		}
	}
}

package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A cache is one model's folder in huggingface_hub's cache, or empty for none:
//
//	models--OWNER--MODEL/
//	  refs/REVISION           the commit that a revision last stood for
//	  snapshots/COMMIT/FILE   a file, or a link to one
//	  .no_exist/COMMIT/FILE   empty; the commit has no such file
type cache string

var errNotCached = errors.New("not cached")

func newCache(root, repo string) cache {
	if root == "" {
		return ""
	}
	return cache(filepath.Join(root, "models--"+strings.ReplaceAll(repo, "/", "--")))
}

// path returns "" if there is no cache, and so names no file.
func (c cache) path(elem ...string) string {
	if c == "" {
		return ""
	}
	return filepath.Join(string(c), filepath.Join(elem...))
}

func (c cache) commit(revision string) string {
	ref, _ := os.ReadFile(c.path("refs", revision)) // With no ref there is no commit.
	return cmp.Or(commitPattern.FindString(revision), commitPattern.FindString(strings.TrimSpace(string(ref))))
}

// snapshot returns the cached files of a revision, if file is among them.
func (c cache) snapshot(revision, file string) (fs.FS, bool) {
	commit := c.commit(revision)
	_, err := os.Stat(c.path("snapshots", commit, file))
	return os.DirFS(c.path("snapshots", commit)), commit != "" && err == nil
}

func (c cache) read(commit, file string) ([]byte, error) {
	if data, err := os.ReadFile(c.path("snapshots", commit, file)); err == nil {
		return data, nil
	}
	if _, err := os.Stat(c.path(".no_exist", commit, file)); err == nil {
		return nil, fmt.Errorf("%s is %w", file, ErrNotFound)
	}
	return nil, errNotCached
}

func (c cache) write(commit, file string, data []byte) {
	save(c.path("snapshots", commit, file), data)
}

func (c cache) noteMissing(commit, file string) { save(c.path(".no_exist", commit, file), nil) }

// setRevision points a revision at a commit, unless it points at a snapshot
// with more than our files in it: an engine may be finding its weights there.
func (c cache) setRevision(revision, commit string, files []string) {
	if old := c.commit(revision); old != "" {
		entries, _ := os.ReadDir(c.path("snapshots", old)) // A missing snapshot has nothing to keep.
		foreign := func(e fs.DirEntry) bool { return !e.IsDir() && !slices.Contains(files, e.Name()) }
		if old == commit || slices.ContainsFunc(entries, foreign) {
			return
		}
	}
	save(c.path("refs", revision), []byte(commit))
}

// save writes a whole file or, if anything fails, none of it.
func save(path string, data []byte) {
	if path == "" || os.MkdirAll(filepath.Dir(path), 0o755) != nil {
		return
	}
	temp, err := os.CreateTemp(filepath.Dir(path), ".*.incomplete")
	if err != nil {
		return
	}
	_, err = temp.Write(data)
	if cmp.Or(err, temp.Chmod(0o644), temp.Sync(), temp.Close()) != nil || os.Rename(temp.Name(), path) != nil {
		os.Remove(temp.Name())
	}
}

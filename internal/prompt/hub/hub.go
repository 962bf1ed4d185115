// Package hub fetches small files of a model from the Hugging Face hub. It
// shares its settings and its cache folder with the huggingface_hub library.
package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing/fstest"
	"time"
)

const (
	maxFileBytes = 256 << 20 // The largest tokenizers are about 35 MB.
	maxRedirects = 5
	// lookupTimeout bounds the first call, after which a cached copy may serve.
	lookupTimeout = 10 * time.Second
	fetchTimeout  = 5 * time.Minute
)

// ErrNotFound means that the hub has no such model or file, or hides it.
var ErrNotFound = errors.New("not found")

// errNoEntry is the ErrNotFound by which the hub vouches that a commit has no such
// file. Any other 404 may be a proxy's or a mirror's, and need not last.
var errNoEntry = fmt.Errorf("%w", ErrNotFound)

// A Client says where the hub and the cache are.
type Client struct {
	Endpoint string
	Token    string // sent to Endpoint's host alone
	CacheDir string // or empty for no cache
	Offline  bool
}

// FromEnv reads HF_ENDPOINT, HF_TOKEN, HF_TOKEN_PATH, HF_HOME, HF_HUB_CACHE and
// HF_HUB_OFFLINE, and the older names that huggingface_hub still takes.
func FromEnv() Client {
	offline := cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE"))
	c := Client{
		Endpoint: strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"),
		Token:    strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))),
		CacheDir: expand(cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), inHome("hub"))),
		Offline:  slices.Contains([]string{"1", "on", "yes", "true"}, strings.ToLower(offline)),
	}
	if c.Token == "" {
		saved, _ := os.ReadFile(expand(cmp.Or(os.Getenv("HF_TOKEN_PATH"), inHome("token")))) // Left by `hf auth login`, if that was run.
		c.Token = strings.TrimSpace(string(saved))
	}
	return c
}

// inHome returns a path in huggingface_hub's folder, still to be expanded.
func inHome(name string) string {
	return cmp.Or(os.Getenv("HF_HOME"), cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache")+"/huggingface") + "/" + name
}

// expand replaces a leading tilde and variables that are set, as huggingface_hub
// does: a container's settings pass through no shell. It returns "" for a tilde with no home.
func expand(path string) string {
	if rest, ok := strings.CutPrefix(path+"/", "~/"); ok {
		home, err := os.UserHomeDir()
		if err != nil {
			return ""
		}
		path = home + "/" + rest
	}
	return filepath.Clean(os.Expand(path, func(name string) string { return cmp.Or(os.Getenv(name), "$"+name) }))
}

var (
	namePattern   = regexp.MustCompile(`^(\w[\w.-]*/)?\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?$`)
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
)

// IsName reports whether s has the form OWNER/MODEL or MODEL, with an optional
// @REVISION such as a commit, a branch or refs/pr/1.
func IsName(s string) bool { return namePattern.MatchString(s) && !strings.Contains(s, "..") }

// Fetch returns files of one revision of a model. The first must exist; others
// that do not are left out. When the hub does not answer, a cached copy serves.
// A cache that cannot be written costs only the next download.
func (c Client) Fetch(ctx context.Context, name string, files []string) (fs.FS, error) {
	if !IsName(name) {
		return nil, fmt.Errorf("%q is not the name of a model", name)
	}
	repo, revision, _ := strings.Cut(name, "@")
	revision = cmp.Or(revision, "main")
	cache := newCache(c.CacheDir, repo)
	err := errors.New("there is no cached copy, and HF_HUB_OFFLINE is set")
	if !c.Offline {
		var fetched fs.FS
		if fetched, err = c.download(ctx, cache, repo, revision, files); err == nil {
			return fetched, nil
		}
	}
	if snapshot, ok := cache.snapshot(revision, files[0]); ok {
		return snapshot, nil
	}
	return nil, err
}

func (c Client) download(ctx context.Context, cache cache, repo, revision string, files []string) (fs.FS, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	commit, err := c.commit(ctx, repo, revision, files[0])
	if err != nil {
		return nil, err
	}
	if commit == "" { // Some mirrors name no commit, and the cache has no place for their files.
		cache = ""
	}
	fetched := fstest.MapFS{}
	for i, file := range files {
		data, err := cache.read(commit, file)
		if errors.Is(err, errNotCached) {
			if data, err = c.get(ctx, repo, cmp.Or(commit, revision), file); err == nil {
				cache.write(commit, file, data)
			} else if errors.Is(err, errNoEntry) {
				cache.noteMissing(commit, file)
			}
		}
		if err == nil {
			fetched[file] = &fstest.MapFile{Data: data}
		} else if i == 0 || !errors.Is(err, ErrNotFound) {
			return nil, err
		}
	}
	cache.setRevision(revision, commit, files)
	return fetched, nil
}

// commit returns the commit that a revision stands for, or "" if the hub does not say.
func (c Client) commit(ctx context.Context, repo, revision, file string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	reply, err := c.do(ctx, http.MethodHead, repo, revision, file)
	if err != nil {
		return "", err
	}
	reply.Body.Close()
	return commitPattern.FindString(reply.Header.Get("X-Repo-Commit")), nil
}

func (c Client) get(ctx context.Context, repo, revision, file string) ([]byte, error) {
	reply, err := c.do(ctx, http.MethodGet, repo, revision, file)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	var data []byte
	if reply.ContentLength <= maxFileBytes {
		if data, err = io.ReadAll(io.LimitReader(reply.Body, maxFileBytes+1)); err != nil {
			return nil, fmt.Errorf("download %s: %w", file, err)
		}
	}
	if max(reply.ContentLength, int64(len(data))) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", file, maxFileBytes>>20)
	}
	return data, nil
}

// do follows redirects, though a HEAD stops at the reply that names the commit.
func (c Client) do(ctx context.Context, method, repo, revision, file string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.Endpoint+"/"+repo+"/resolve/"+url.PathEscape(revision)+"/"+file, nil)
	if err != nil || request.URL.Host == "" {
		return nil, errors.New("HF_ENDPOINT is not a URL such as https://huggingface.co")
	}
	request.Close = true // Nothing more is fetched for a long time.
	if c.Token != "" {
		request.Header.Set("Authorization", "Bearer "+c.Token)
	}
	hub := request.URL
	client := http.Client{CheckRedirect: func(next *http.Request, via []*http.Request) error {
		if method == http.MethodHead && next.Response.Header.Get("X-Repo-Commit") != "" {
			return http.ErrUseLastResponse
		}
		if len(via) > maxRedirects {
			return errors.New("too many redirects")
		}
		// net/http would give the token to a subdomain or another port.
		if next.URL.Scheme != hub.Scheme || next.URL.Host != hub.Host {
			next.Header.Del("Authorization")
		}
		next.Close = true
		return nil
	}}
	reply, err := client.Do(request)
	if err != nil {
		if failure, ok := errors.AsType[*url.Error](err); ok {
			err = failure.Err // A redirect's URL may carry a signature.
		}
		return nil, fmt.Errorf("fetch %s from %s: %w", file, hub.Host, err)
	}
	status := reply.StatusCode
	if status == http.StatusOK || method == http.MethodHead && status/100 == 3 {
		return reply, nil
	}
	reply.Body.Close()
	switch status {
	case http.StatusNotFound:
		cause := ErrNotFound
		if reply.Header.Get("X-Error-Code") == "EntryNotFound" && reply.Header.Get("X-Repo-Commit") == revision {
			cause = errNoEntry
		}
		return nil, fmt.Errorf("%s is %w at %s", file, cause, hub.Host)
	case http.StatusUnauthorized, http.StatusForbidden:
		return nil, fmt.Errorf("%s refuses %s (status %d): check the name, and set HF_TOKEN if the model is gated or private", hub.Host, file, status)
	}
	return nil, fmt.Errorf("fetch %s from %s: status %d", file, hub.Host, status)
}

package hub

import (
	"errors"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

var (
	firstCommit, secondCommit = strings.Repeat("1", 40), strings.Repeat("2", 40)
	wanted                    = []string{"tokenizer.json", "absent.json", "more/extra.jinja"}
)

// A fakeHub serves org/model. Like the real one it sends large files from another host.
type fakeHub struct {
	mu        sync.Mutex
	commit    string
	status    int // if set, the answer to everything
	downloads int
	stray     bool // a proxy answers 404 for extra.jinja
	client    Client
	cdnToken  string
}

func (h *fakeHub) with(change func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change()
}

func newFakeHub(t *testing.T) *fakeHub {
	h := &fakeHub{commit: firstCommit}
	cdn := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.with(func() {
			h.cdnToken += r.Header.Get("Authorization")
			h.downloads++
			_, _ = w.Write([]byte("tokenizer at " + h.commit))
		})
	}))
	hub := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.mu.Lock()
		defer h.mu.Unlock()
		w.Header().Set("X-Repo-Commit", h.commit)
		path := r.URL.EscapedPath()
		revision, _, _ := strings.Cut(strings.TrimPrefix(path, "/org/model/resolve/"), "/")
		switch {
		case h.status != 0:
			w.WriteHeader(h.status)
		case r.Header.Get("Authorization") != "Bearer secret":
			w.WriteHeader(http.StatusUnauthorized)
		case strings.HasPrefix(path, "/org/huge/"):
			w.Header().Set("Content-Length", "999999999999")
		case strings.HasPrefix(path, "/org/loop/"):
			http.Redirect(w, r, path, http.StatusFound)
		case !slices.Contains([]string{"main", "refs%2Fpr%2F1", h.commit}, revision), h.stray && strings.HasSuffix(path, "extra.jinja"):
			http.NotFound(w, r)
		case strings.HasSuffix(path, "absent.json"):
			h.downloads++
			w.Header().Set("X-Error-Code", "EntryNotFound")
			http.NotFound(w, r)
		case strings.HasSuffix(path, "tokenizer.json"):
			http.Redirect(w, r, cdn.URL, http.StatusFound)
		default:
			h.downloads++
			_, _ = w.Write([]byte("extra"))
		}
	}))
	t.Cleanup(cdn.Close)
	t.Cleanup(hub.Close)
	h.client = Client{Endpoint: hub.URL, Token: "secret", CacheDir: t.TempDir()}
	return h
}

func (h *fakeHub) expect(t *testing.T, commit string) {
	t.Helper()
	files, err := h.client.Fetch(t.Context(), "org/model", wanted)
	if err != nil {
		t.Fatal(err)
	}
	tokenizer, _ := fs.ReadFile(files, wanted[0])
	_, absent := fs.ReadFile(files, wanted[1])
	extra, _ := fs.ReadFile(files, wanted[2])
	if string(tokenizer) != "tokenizer at "+commit || !errors.Is(absent, fs.ErrNotExist) || string(extra) != "extra" {
		t.Fatalf("got %q, %v and %q", tokenizer, absent, extra)
	}
}

func TestFetchesOnceAndKeepsTheTokenAtTheHub(t *testing.T) {
	h := newFakeHub(t)
	h.expect(t, firstCommit)
	h.expect(t, firstCommit)
	h.with(func() {
		if h.downloads != len(wanted) || h.cdnToken != "" {
			t.Errorf("%d downloads; the other host got the token %q", h.downloads, h.cdnToken)
		}
	})
	for _, path := range []string{"refs/main", "snapshots/" + firstCommit + "/tokenizer.json", ".no_exist/" + firstCommit + "/absent.json"} {
		if _, err := os.Stat(filepath.Join(h.client.CacheDir, "models--org--model", path)); err != nil {
			t.Error(err)
		}
	}
}

func TestAStray404IsNotRemembered(t *testing.T) {
	h := newFakeHub(t)
	h.with(func() { h.stray = true })
	if _, err := h.client.Fetch(t.Context(), "org/model", wanted); err != nil {
		t.Fatal(err)
	}
	h.with(func() { h.stray = false })
	h.expect(t, firstCommit)
}

func TestRevisionWithSlashes(t *testing.T) {
	client := newFakeHub(t).client
	for _, client.Offline = range []bool{false, true} {
		if _, err := client.Fetch(t.Context(), "org/model@refs/pr/1", wanted); err != nil {
			t.Fatal(err)
		}
	}
	if ref, err := os.ReadFile(filepath.Join(client.CacheDir, "models--org--model/refs/refs/pr/1")); string(ref) != firstCommit {
		t.Errorf("the ref is %q: %v", ref, err)
	}
}

func TestCachedCopyServesWhenTheHubDoesNot(t *testing.T) {
	h := newFakeHub(t)
	h.expect(t, firstCommit)
	h.with(func() { h.commit = secondCommit })
	h.client.Offline = true
	h.expect(t, firstCommit)
	h.client.Offline = false
	h.expect(t, secondCommit)
	h.with(func() { h.status = http.StatusBadGateway })
	h.expect(t, secondCommit)
}

func TestAnEnginesSnapshotKeepsItsRef(t *testing.T) {
	h := newFakeHub(t)
	h.expect(t, firstCommit)
	cache := newCache(h.client.CacheDir, "org/model")
	cache.write(firstCommit, "model.safetensors", nil)
	h.with(func() { h.commit = secondCommit })
	h.expect(t, secondCommit)
	if got := cache.commit("main"); got != firstCommit {
		t.Errorf("main is now %s", got)
	}
}

func TestWorksWithoutACache(t *testing.T) {
	h := newFakeHub(t)
	h.with(func() { h.commit = "../../outside" })
	h.expect(t, "../../outside")
	if entries, _ := os.ReadDir(h.client.CacheDir); len(entries) > 0 {
		t.Errorf("cached %v under no commit", entries)
	}
	h.with(func() { h.commit = firstCommit })
	h.client.CacheDir = filepath.Join(os.DevNull, "unwritable")
	h.expect(t, firstCommit)
}

func TestErrorsNameTheCause(t *testing.T) {
	good := newFakeHub(t).client
	for _, c := range []struct {
		client     Client
		name, want string
	}{
		{good, "org/typo", "not found"},
		{good, "org/huge", "larger than"},
		{good, "org/loop", "redirects"},
		{good, "org/../model", "not the name"},
		{good, "org/model@refs/../../x", "not the name"},
		{good, "org/model@/x", "not the name"},
		{Client{Endpoint: good.Endpoint}, "org/model", "HF_TOKEN"},
		{Client{Endpoint: good.Endpoint, Offline: true}, "org/model", "HF_HUB_OFFLINE"},
		{Client{Endpoint: "nonsense"}, "org/model", "HF_ENDPOINT"},
	} {
		if _, err := c.client.Fetch(t.Context(), c.name, wanted); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.name, err, c.want)
		}
	}
}

func TestFromEnv(t *testing.T) {
	home := t.TempDir()
	for _, dir := range []string{".cache/huggingface", "hf", "secrets"} {
		save(filepath.Join(home, dir, "token"), []byte("in "+dir+"\n"))
	}
	const hub = "https://huggingface.co"
	for settings, want := range map[string]Client{
		"":      {hub, "in .cache/huggingface", home + "/.cache/huggingface/hub", false},
		"HOME=": {hub, "", "", false},
		"HF_HOME=~/hf HF_ENDPOINT=http://mirror.test/ HF_HUB_OFFLINE=0":                        {"http://mirror.test", "in hf", home + "/hf/hub", false},
		"HF_TOKEN_PATH=$HOME/secrets/token XDG_CACHE_HOME=/xdg":                                {hub, "in secrets", "/xdg/huggingface/hub", false},
		"HF_TOKEN=given HF_TOKEN_PATH=~/secrets/token HF_HUB_CACHE=/cache HF_HUB_OFFLINE=True": {hub, "given", "/cache", true},
		"HUGGING_FACE_HUB_TOKEN=old HUGGINGFACE_HUB_CACHE=/old TRANSFORMERS_OFFLINE=1":         {hub, "old", "/old", true},
	} {
		const unset = `HF_HOME HF_ENDPOINT HF_TOKEN HF_TOKEN_PATH HF_HUB_CACHE HF_HUB_OFFLINE
			XDG_CACHE_HOME HUGGING_FACE_HUB_TOKEN HUGGINGFACE_HUB_CACHE TRANSFORMERS_OFFLINE `
		t.Setenv("HOME", home)
		for setting := range strings.FieldsSeq(unset + settings) {
			name, value, _ := strings.Cut(setting, "=")
			t.Setenv(name, value)
		}
		if got := FromEnv(); got != want {
			t.Errorf("%q: got %+v, want %+v", settings, got, want)
		}
	}
}

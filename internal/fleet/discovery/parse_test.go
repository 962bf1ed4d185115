package discovery

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const plainList = "http://a:8000\nb:8000,events=5557,api-key=x#y\ndns+http://c:8000\n"

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestEverySavedFormReadsTheSame(t *testing.T) {
	want, err := parseList("", plainList)
	if err != nil || len(want) != 3 || want[1].Spec.Authorization() != "Bearer x#y" || want[2].Name != "c" {
		t.Fatalf("the plain list = %v, %v", want, err)
	}
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plainList)
	for form, text := range map[string]string{
		"BOM":           "\ufeff" + plainList,
		"UTF-16":        utf16,
		"CRLF":          strings.ReplaceAll(plainList, "\n", "\r\n"),
		"CR":            strings.ReplaceAll(plainList, "\n", "\r"),
		"no last break": strings.TrimSpace(plainList),
		"blank lines":   "\n" + strings.ReplaceAll(plainList, "\n", " \n\t\n  "),
		"comments":      "# caf\xe9\n" + strings.ReplaceAll(plainList, "\n", "\t# rack 2\n  #d:8000\n"),
		"spaces":        strings.ReplaceAll(plainList, ",", " , "),
		"repeats":       plainList + plainList,
	} {
		got, err := openList(write(t, filepath.Join(t.TempDir(), "workers"), text))
		if err != nil || !slices.Equal(got.entries, want) {
			t.Errorf("%s: got %v, %v", form, got, err)
		}
	}
}

func TestABadFileIsOneLineThatNamesTheCause(t *testing.T) {
	dir := t.TempDir()
	for text, want := range map[string]string{
		"a:1\r\n\r\nftp://b\r\n":            `workers:3: worker "ftp://b": the scheme`,
		"a:1,api-key=secret,evnts=5":        `workers:1: worker "a:1": "evnts": unknown override; did you mean events?`,
		"a:1,block_size=16":                 "did you mean block-size?",
		"a:1,c2secret==":                    "unknown override after comma 1; the nearest is",
		"a:1,api-key secret":                "what follows comma 1 is not KEY=VALUE",
		"a:1,id=x,secret":                   "what follows comma 2 is not KEY=VALUE",
		"a:1 api-key=secret":                "workers:1: ",
		"a:1;api-key=secret":                "workers:1: ",
		"a:1\tapi_key: secret":              "workers:1: ",
		"a:1,id=x\n\nb:1,id=x":              `workers:3: line 1 has a different worker with the id "x"`,
		"a:1 b:1":                           "workers:1: ",
		"h\x00t\x00":                        "save the file as UTF-8",
		"dns+u:secret@a:1,id=x":             "cannot go with dns+",
		"dns+a:1,advertise=b:1":             "cannot go with dns+",
		"dns+a:1,events=tcp://b:5557":       "as a port",
		"dns+a:1,events=bind:5557":          "as a port",
		"dns+a:1,replay=ipc:///run/r":       "as a port",
		strings.Repeat("#", maxFileBytes+1): "larger than 8.0 MiB",
	} {
		_, err := openList(write(t, filepath.Join(dir, "workers"), text))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "secret") {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
	for path, want := range map[string]string{dir: "not a regular file", filepath.Join(dir, "absent"): "no such file"} {
		if _, err := Open(Config{File: path}, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", path, err, want)
		}
	}
}

func TestAFileCaughtHalfWrittenOrLeftEmptyChangesNothing(t *testing.T) {
	path := write(t, filepath.Join(t.TempDir(), "workers"), plainList)
	file, err := openList(path)
	if err != nil {
		t.Fatal(err)
	}
	for i, step := range []struct {
		text    string
		entries int
	}{{"", 3}, {"a:80", 3}, {"a:8000", 3}, {"a:8000", 1}, {"", 1}, {"", 1}, {"#", 1}, {"#", 0}} {
		write(t, path, step.text)
		if _, err := file.refresh(); (err != nil) != (i == 5) || len(file.entries) != step.entries {
			t.Errorf("reading %d: %d entries, want %d; %v", i, len(file.entries), step.entries, err)
		}
	}
}

func TestOverridesGoToEachAddress(t *testing.T) {
	for _, c := range []struct{ pattern, address, want string }{
		{"dns+gpu:8000,events=5557,replay=GPU:5558,block-size=32,api-key=k", "127.0.0.2", "127.0.0.2:8000,events=127.0.0.2:5557,replay=127.0.0.2:5558,block-size=32,api-key=k"},
		{"dns+https://gpu/a/v1,events=off", "::1", "https://[::1]:443/a,events=off"},
	} {
		pattern, err := ParseEntry(c.pattern)
		if err != nil {
			t.Fatal(err)
		}
		want, _ := ParseEntry(c.want)
		if got := pattern.at(netip.MustParseAddr(c.address)); got != want.Spec {
			t.Errorf("%s at %s = %v, want %v", c.pattern, c.address, got, want.Spec)
		}
	}
}

func FuzzList(f *testing.F) {
	f.Add(plainList)
	f.Add("dns+[::1]:1,events=*:5 # x\r")
	f.Fuzz(func(t *testing.T, text string) {
		entries, err := parseList("workers", text)
		if err != nil && strings.ContainsAny(err.Error(), "\r\n") {
			t.Fatalf("the error has several lines: %q", err)
		}
		for _, e := range entries {
			if e.Name != "" && !strings.HasPrefix(e.at(netip.IPv6Loopback()).ID, "[::1]:") {
				t.Fatalf("%v does not take its address", e)
			}
		}
	})
}

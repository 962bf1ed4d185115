package access

import (
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"golang.org/x/text/encoding/unicode"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
)

// A followed is a keyring that follows a file, with no clock of its own.
type followed struct {
	*Keyring
	t     *testing.T
	files Files
	path  string
	log   strings.Builder
}

func follow(t *testing.T, path string) *followed {
	t.Helper()
	f := &followed{Keyring: NewKeyring(nil, ""), t: t, path: path}
	if err := f.Follow(&f.files, path); err != nil {
		t.Fatal(err)
	}
	return f
}

func (f *followed) poll(times int) {
	for range times {
		f.files.refresh(slog.New(slog.NewTextHandler(&f.log, nil)))
	}
}

func (f *followed) rewrite(text string) {
	accesstest.Write(f.t, f.path, text)
	f.poll(2)
}

func client(t *testing.T, text, tenantSecret string) *Client {
	t.Helper()
	key, err := ParseKey(text)
	if err != nil {
		t.Fatal(err)
	}
	secret, _, _ := strings.Cut(text, ",")
	return NewKeyring([]Key{key}, tenantSecret).Find(secret)
}

const twoKeys = "hush-one,name=Zoë,rpm=60,tpm=1000\nhush#two,pin,priority\n"

func TestEverySavedFormOfAKeyFileReadsTheSame(t *testing.T) {
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(twoKeys)
	for name, text := range map[string]string{
		"clean":    twoKeys,
		"BOM":      "\ufeff" + twoKeys,
		"UTF-16":   wide,
		"CRLF":     strings.ReplaceAll(twoKeys, "\n", "\r\n"),
		"CR":       strings.ReplaceAll(twoKeys, "\n", "\r"),
		"unended":  strings.TrimSpace(twoKeys),
		"comments": "# hush-old\n\n" + strings.ReplaceAll(twoKeys, "\n", "\t# a note, with commas\n \n"),
		"spaces":   " " + strings.NewReplacer(",", " , ", "=", " = ").Replace(twoKeys),
		"repeated": twoKeys + twoKeys,
	} {
		ring := follow(t, accesstest.File(t, text))
		one, two := ring.Find("hush-one"), ring.Find("hush#two")
		if one == nil || one.Key != (Key{digest: one.digest, name: "Zoë", requestsPerMinute: 60, tokensPerMinute: 1000}) ||
			two == nil || two.Key != (Key{digest: two.digest, MayPin: true, MayPrioritize: true}) || len(ring.valid.Load().clients) != 2 {
			t.Errorf("%s: got %+v and %+v", name, one, two)
		}
		for _, wrong := range []string{"", "hush", "hush-old", "HUSH-ONE", "hush-one2", "Zoë"} {
			if ring.Find(wrong) != nil {
				t.Errorf("%s: %q is admitted", name, wrong)
			}
		}
	}
}

func TestABadKeyFileKeepsTheOldKeysAndQuotesNone(t *testing.T) {
	for text, want := range map[string]string{
		"":                               "is empty",
		"\ufeff \r\n":                    "is empty",
		"hush-new\nhush-o":               "half-written",
		"hush-new,hush-other\n":          ":1: an API key has the form",
		"# c\r\nhush-new hush-other\n":   ":2: bad key: it holds a space",
		"hush-new\n\ufeffhush-other\n":   ":2: bad key: it holds a space or an invisible",
		"\"hush-new\"\n":                 "quotation mark",
		"hush-new;pin\n":                 "semicolon",
		"hush-\xe9\n":                    "save the file as UTF-8",
		"name=a,hush-new\n":              "put the key first",
		"hush-new,\npin\n":               ":1: an API key has the form",
		",name=hush\n":                   "it is empty",
		"hush-new,rpm=hush\n":            "rpm= takes a whole number",
		"hush-new,tpm=0\n":               "tpm= takes a whole number",
		"hush-new,rpm=1,rpm=2\n":         "has the form",
		"hush-new,pin=false\n":           "has the form",
		"hush-new,name=<hush>\n":         "name= takes",
		"hush-new,name=my-hush-new\n":    "name= holds the key",
		"hush-new,pin\nhush-new,rpm=1\n": ":2: line 1 has the same key",
	} {
		ring := follow(t, accesstest.File(t, twoKeys))
		ring.rewrite(text)
		ring.poll(3)
		if log := ring.log.String(); !strings.Contains(log, want) || strings.Contains(log, "hush") || strings.Count(log, "\n") != 1 {
			t.Errorf("%q: want one line with %q and no key, got %s", text, want, log)
		}
		if ring.Find("hush-one") == nil || ring.Find("hush-new") != nil || ring.Find("") != nil || testutil.ToFloat64(&ring.files) != 1 {
			t.Errorf("%q changed the keys, or is not counted as stale", text)
		}
		ring.rewrite("hush-new\n")
		if ring.Find("hush-one") != nil || ring.Find("hush-new") == nil || testutil.ToFloat64(&ring.files) != 0 {
			t.Errorf("after %q, a good file is not taken up", text)
		}
	}
}

func TestAFileThatIsBeingWrittenIsPassedOver(t *testing.T) {
	ring := follow(t, accesstest.File(t, twoKeys))
	next := "hush-new\n" + twoKeys
	for n := range len(next) + 1 {
		accesstest.Write(t, ring.path, next[:n])
		if ring.poll(1); ring.Find("hush#two") == nil || ring.Find(next[:n]) != nil {
			t.Fatalf("the first %d bytes were taken up", n)
		}
	}
	if ring.poll(1); ring.Find("hush-new") == nil {
		t.Error("the finished file is not taken up")
	}
}

func TestOnlyCommentsRevokeEveryKeyAndAMissingFileNone(t *testing.T) {
	ring := follow(t, accesstest.File(t, twoKeys))
	if err := os.Remove(ring.path); err != nil {
		t.Fatal(err)
	}
	if ring.poll(2); ring.Find("hush-one") == nil || !strings.Contains(ring.log.String(), "no such file") {
		t.Errorf("a missing file revoked a key, or was not reported: %s", &ring.log)
	}
	if ring.rewrite("# hush-one\n"); ring.Find("hush-one") != nil || ring.Find("") != nil {
		t.Error("a file of comments admits someone")
	}
}

func TestKubernetesSwapsALinkToAFolder(t *testing.T) {
	dir := t.TempDir()
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	mount := func(text string) {
		must(os.Symlink(filepath.Dir(accesstest.File(t, text)), filepath.Join(dir, "..data_tmp")))
		must(os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
	}
	mount("hush-one")
	must(os.Symlink("..data/file", filepath.Join(dir, "keys")))
	ring := follow(t, filepath.Join(dir, "keys"))
	mount("hush-two")
	if ring.poll(2); ring.Find("hush-one") != nil || ring.Find("hush-two") == nil {
		t.Errorf("the new secret is not taken up: %s", &ring.log)
	}
}

func manyKeys(n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, "sk-%d\n", i)
	}
	return text.String()
}

func TestTheNumberOfKeysIsBounded(t *testing.T) {
	if _, err := parseKeys("f", manyKeys(maxKeys+1)); err == nil || err.Error() != "f:100001: the file is over the limit of 100000 keys" {
		t.Errorf("got %v", err)
	}
}

func TestAReloadKeepsLimitsLabelsAndCounts(t *testing.T) {
	ring, now := follow(t, accesstest.File(t, "a-1,name=a,rpm=1\nb-1\nidle\ngone,name=g\n")), time.Now()
	for _, secret := range []string{"a-1", "b-1", "gone"} {
		c := ring.Find(secret)
		if c.Admit(now) != nil {
			t.Fatalf("%s is limited at once", secret)
		}
		c.Account(now, Served, Tokens{Prompt: 10, Cached: 4, Output: 1})
	}
	ring.rewrite("new\na-2,name=a\nb-1\nidle\na-1,name=a,rpm=1\n")
	if ring.Find("a-1").Admit(now) == nil {
		t.Error("a reload refilled a bucket")
	}
	ring.Find("a-1").Account(now, RateLimited, Tokens{})
	ring.Find("a-2").Account(now, Failed, Tokens{Prompt: 5})
	want := `# HELP stoker_key_requests_total Finished requests by the name of their API key: served, limited by the key's rate limit, or failed.
# TYPE stoker_key_requests_total counter
stoker_key_requests_total{key="#1",result="failed"} 0
stoker_key_requests_total{key="#1",result="limited"} 0
stoker_key_requests_total{key="#1",result="served"} 1
stoker_key_requests_total{key="a",result="failed"} 1
stoker_key_requests_total{key="a",result="limited"} 1
stoker_key_requests_total{key="a",result="served"} 1
`
	if err := testutil.CollectAndCompare(ring, strings.NewReader(want), "stoker_key_requests_total"); err != nil {
		t.Error(err)
	}
	if problems, err := testutil.CollectAndLint(ring); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
	if ring.rewrite("a-1,name=a,rpm=2\n"); ring.Find("a-1").Admit(now) != nil {
		t.Error("a raised limit does not apply")
	}
}

// Whatever the pattern of arrivals, a client gets no more than a minute's worth
// beyond its rate, and RetryAfter is exactly when it is admitted again.
func TestRequestLimit(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, rpm := range []int{1, 7, 60, 1000} {
		c, start := client(t, fmt.Sprint("k,rpm=", rpm), ""), time.Now()
		now, admitted := start, 0
		for c.Admit(now) == nil {
			admitted++
		}
		if admitted != rpm {
			t.Errorf("rpm=%d admits a burst of %d", rpm, admitted)
		}
		for range 2000 {
			now = now.Add(time.Duration(random.Int64N(int64(time.Minute) / int64(rpm))))
			if over := c.Admit(now); over != nil {
				if now = now.Add(over.RetryAfter); c.Admit(now.Add(-1)) == nil || c.Admit(now) != nil {
					t.Fatalf("rpm=%d: %v is not the wait", rpm, over.RetryAfter)
				}
			}
			if admitted++; float64(admitted) > float64(rpm)*(1+now.Sub(start).Minutes())+0.001 {
				t.Fatalf("rpm=%d admits %d in %v", rpm, admitted, now.Sub(start))
			}
		}
	}
}

func TestTokenLimit(t *testing.T) {
	c, now := client(t, "k,tpm=600,rpm=100", ""), time.Now()
	c.Account(now, Served, Tokens{Prompt: 500, Output: 99})
	if over := c.Admit(now); over != nil {
		t.Errorf("with one token left: %+v", over)
	}
	c.Account(now, Served, Tokens{Prompt: 300})
	if over := c.Admit(now); over == nil || *over != (Limited{"600 tokens a minute (tpm=)", 30 * time.Second}) {
		t.Errorf("299 tokens in debt: %+v", over)
	}
	c.Account(now, Served, Tokens{Prompt: math.MaxInt, Output: math.MaxInt})
	if over := c.Admit(now); over == nil || over.RetryAfter.Round(time.Second) != maxDebt {
		t.Errorf("after an absurd count: %+v", over)
	}
}

func TestSaltsAndTenants(t *testing.T) {
	a := client(t, "key-a", "")
	salts := []string{a.Salt(""), a.Salt("mine"), client(t, "key-b", "").Salt(""), client(t, "key-b", "").Salt(a.Salt("")), client(t, "key-a", "fleet").Salt("")}
	if slices.Sort(salts); len(slices.Compact(salts)) != 5 {
		t.Errorf("salts coincide: %q", salts)
	}
	// Routers of different versions must agree on it, and a change would empty every cache.
	if got := client(t, "key-a,name=renamed,pin", "").Salt("mine"); got != "d1b0b1c55d03a75166500505e67c3af0" {
		t.Errorf("the salt is %s", got)
	}
	if a.Tenant != client(t, "key-a,pin", "").Tenant || a.Tenant == client(t, "key-a", "fleet").Tenant || a.Tenant == client(t, "key-b", "").Tenant {
		t.Error("the tenant of a key with no name must depend on the key and the tenant secret alone")
	}
	if got := client(t, "key-a,name=search", "").Tenant; got != "search" {
		t.Errorf("the tenant of a named key is %q", got)
	}
}

func TestReadSecret(t *testing.T) {
	if got, err := ReadSecret(accesstest.File(t, "\ufeff# The engines' key\r\n hush \r\n\r\n")); got != "hush" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	for text, want := range map[string]string{"\n# c\n": "holds no secret", "hush\nhush\n": ":2: want one line", "Bearer hush": ":1: bad secret"} {
		if _, err := ReadSecret(accesstest.File(t, text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func FuzzKeyFile(f *testing.F) {
	f.Add(twoKeys)
	f.Add("hush , name = x # c\r\n#\rhush,tpm=10000000000,rpm=1")
	f.Add("name=hush,hush\n\"hush\";\x00")
	f.Fuzz(func(t *testing.T, text string) {
		keys, err := parseKeys("f", text)
		if err != nil {
			if message := err.Error(); strings.Contains(message, "hush") || strings.Contains(message, "\n") {
				t.Fatalf("the error quotes the file: %q", message)
			}
			return
		}
		again, err := parseKeys("f", "# A title\r\n"+strings.ReplaceAll(text, "\n", " \r\n\r\n"))
		if err != nil || !slices.Equal(keys, again) {
			t.Fatalf("with CRLF and blank lines it reads differently: %v", err)
		}
		ring := NewKeyring(keys, "")
		if ring.Find("") != nil {
			t.Fatal("a request with no key is admitted")
		}
		for _, c := range ring.valid.Load().clients {
			if over := c.Admit(time.Now()); over != nil {
				t.Fatalf("a first request is refused: %+v", over)
			}
			c.Account(time.Now(), Served, Tokens{})
		}
		testutil.CollectAndCount(ring) // It panics on a label that Prometheus would refuse.
	})
}

func BenchmarkFind(b *testing.B) {
	for _, n := range []int{1, maxKeys} {
		keys, _ := parseKeys("f", manyKeys(n))
		ring := NewKeyring(keys, "")
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			for b.Loop() {
				ring.Find("sk-0")
			}
		})
	}
}

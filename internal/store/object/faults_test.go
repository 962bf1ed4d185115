package object

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/object/s3test"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func hang(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
	_, _ = io.Copy(io.Discard, r.Body) // Only then does the server notice that its client has gone.
	<-r.Context().Done()
}

func die(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }

// refuse quotes the request's credentials wherever it can.
func refuse(status int, code string) s3test.Fault {
	return func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(status)
		fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%s</Message><Region>%[2]s</Region></Error>", code, r.Header.Get("Authorization"))
	}
}

// half sends the first half of the server's reply, and then fails.
func half(then s3test.Fault) s3test.Fault {
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		reply := httptest.NewRecorder()
		server.ServeHTTP(reply, r)
		for name, values := range reply.Header() {
			w.Header()[name] = values
		}
		_, _ = w.Write(reply.Body.Bytes()[:reply.Body.Len()/2])
		_ = http.NewResponseController(w).Flush()
		then(w, r, server)
	}
}

func mistakesShowAtTheStart(t *testing.T, s site) {
	s.Fail(refuse(http.StatusForbidden, "InvalidAccessKeyId"))
	moved := newSite(t, s.server)
	moved.Fail(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
		w.WriteHeader(http.StatusMovedPermanently)
	})
	var refused *machine
	for url, problem := range map[string]string{
		"http://" + s.server.Address + "/absent":         "the bucket does not exist",
		"https://" + s.server.Address + "/cache":         "does not speak TLS",
		"http://127.0.0.1:" + testenv.Port(t) + "/cache": "connection refused",
		s.url:     "refuses access (HTTP 403 InvalidAccessKeyId)",
		moved.url: "in the region eu-west-1",
	} {
		m, chain := boot(t, url, store.Config{HostBytes: 1 << 20}), prompt("", 4, 4)
		m.awaitProblem(problem)
		if log := m.logged.String(); !strings.Contains(log, "level=WARN") || !strings.Contains(log, problem) {
			t.Errorf("the log does not say %q", problem)
		}
		m.connect("model", smallBlock).put(chain)
		m.want(prompt("", 4, 9), 4)
		if url == s.url {
			refused = m
		} else if !strings.HasSuffix(url, "absent") { // SeaweedFS would make the bucket.
			m.drain()
			m.stop()
		}
	}
	s.Fail(nil)
	testenv.Await(t, "a write after the recovery", func() bool {
		return refused.count().WrittenObjects == 1
	})
	refused.ready()
}

// The prompt has objects of 8, 4 and 2 blocks, of which the second is spoiled.
func badObjects(t *testing.T, shared site) {
	chain, decoy := prompt("", 14, 14), prompt("decoy", 8, 12)
	flip := func(at int) func(_, _ []byte) []byte {
		return func(data, _ []byte) []byte {
			data[at] ^= 1
			return data
		}
	}
	for name, c := range map[string]struct {
		spoil   func(data, other []byte) []byte
		found   int
		damaged int64
	}{
		"gone":    {nil, 8, 0},
		"empty":   {func(_, _ []byte) []byte { return nil }, 8, 1},
		"header":  {flip(8), 8, 1},
		"hash":    {flip(headerSize + 16), 8, 1},
		"block":   {flip(tableEnd(4) + 3*smallBlock), 11, 1},
		"cut":     {func(data, _ []byte) []byte { return data[:len(data)-1] }, 8, 1},
		"swapped": {func(_, other []byte) []byte { return other }, 8, 1},
		"later":   {func(data, _ []byte) []byte { return laterVersion(data) }, 8, 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, shared.server)
			seed(t, s.url, chain, decoy)
			m := start(t, s.url)
			name := s.object(m, chain, 12)
			s.Fail(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if r.Method == http.MethodDelete || r.URL.Query().Has("list-type") { // Only the read can tell.
					refuse(http.StatusForbidden, "AccessDenied")(w, r, server)
				} else {
					server.ServeHTTP(w, r)
				}
			})
			if c.spoil == nil {
				s.server.Remove(t, name)
			} else {
				s.server.Put(t, name, c.spoil(s.server.Get(t, name), s.server.Get(t, s.object(m, decoy, 12))))
			}
			m.want(chain, c.found)
			m.settle()
			equal(t, "damaged objects", m.count().Damaged, c.damaged)
			reads := s.objectRequests("GET")
			m.want(chain, c.found)
			equal(t, "reads of a second lookup", s.objectRequests("GET")-reads, 0)

			foreign := strings.HasSuffix(t.Name(), "later")
			if c.spoil != nil && !foreign {
				testenv.Await(t, "an attempt to delete it", func() bool { return s.objectRequests("DELETE") == 1 })
			}
			s.Fail(nil)
			m.put(chain)
			m.want(chain, 14)
			m.settle()
			if foreign {
				equal(t, "the version of an object that is not ours to replace", le.Uint32(s.server.Get(t, name)[8:]), version+1)
				equal(t, "deletions", s.objectRequests("DELETE"), 0)
			} else {
				start(t, s.url).want(chain, 14)
			}
		})
	}
}

func laterVersion(data []byte) []byte {
	le.PutUint32(data[8:], version+1)
	return slices.Concat(seal(slices.Clone(data[:headerSize-sumSize])), data[headerSize:], []byte("more"))
}

func badReplies(t *testing.T, shared site) {
	chain := prompt("", 16, 16)
	seed(t, shared.url, chain)
	for name, c := range map[string]struct {
		fault    s3test.Fault
		perBlock time.Duration
		most     int
	}{
		"dead":     {die, patient, 0},
		"refusing": {refuse(http.StatusForbidden, "canary"), patient, 0},
		"busy":     {refuse(http.StatusServiceUnavailable, "SlowDown"), patient, 0},
		"cut off":  {half(die), patient, 7},
		"silent":   {hang, 20 * time.Millisecond, 0},
		"stalled":  {half(hang), 20 * time.Millisecond, 7},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, shared.server)
			m := start(t, s.URL(shared.prefix))
			s.onObjects("GET", c.fault)
			// A patient lookup would wait for a quarter of an hour, and the others' requests never end.
			testenv.Await(t, "a read to be tried", func() bool {
				if found := m.get(chain, 0, c.perBlock); found > c.most {
					t.Fatalf("%d blocks were found", found)
				}
				m.settle()
				return m.count().Incomplete > 0
			})
			equal(t, "damaged objects", m.count().Damaged, 0)
			s.Fail(nil)
			testenv.Await(t, "the bucket to be used again", func() bool { return m.get(chain, 0, patient) == 16 })
		})
	}
}

func aSlowBucket(t *testing.T, s site) {
	chain := prompt("", 16, 16)
	seed(t, s.url, chain)
	m := start(t, s.url)
	s.onObjects("GET", hang)
	const perBlock = 50 * time.Millisecond
	testenv.Await(t, "a read to be given up", func() bool {
		equal(t, "blocks found", m.get(chain, 0, perBlock), 0)
		m.settle()
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.link.measured()
	})
	s.Fail(nil)
	if m.session.Await(keysOf(chain), 0, perBlock) != nil {
		t.Fatal("a lookup waits for a bucket that was too slow")
	}
	testenv.Await(t, "a probe to find that it has recovered", func() bool { return m.get(chain, 0, perBlock) == 16 })
}

func aFullBucket(t *testing.T, s site) {
	old, fresh := prompt("old", 0, 4), prompt("fresh", 0, 4)
	seed(t, s.url, old)
	m := start(t, s.url)
	s.onObjects("PUT", refuse(http.StatusInsufficientStorage, "XMinioStorageFull"))
	m.put(fresh)
	m.want(fresh, 4)
	m.awaitProblem("HTTP 507 XMinioStorageFull")
	m.want(old, 4)
	m.settle()
	s.Fail(nil)
	m.want(fresh, 4)
	m.ready()
	start(t, s.url).want(fresh, 4)
}

func anObjectThatNeverComes(t *testing.T, s site) {
	chain := prompt("", 4, 4)
	seed(t, s.url, chain)
	m := start(t, s.url)
	s.onObjects("GET", refuse(http.StatusInternalServerError, "InternalError"))
	for range 2 * maxStrikes {
		m.ready().want(chain, 0)
		m.settle()
	}
	equal(t, "lookups that tried it", m.count().Incomplete, maxStrikes)
	m.put(chain)
	m.want(chain, 4)
	m.settle()
	equal(t, "objects written in its place", m.count().WrittenObjects, 1)
}

func TestAPageOfAListingIsBounded(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(make([]byte, maxPageBytes+1))
	}))
	defer server.Close()
	client := http.Client{Transport: boundedPages{server.Client().Transport}}
	for path, whole := range map[string]bool{"/bucket/?list-type=2": false, "/bucket/object": true} {
		reply, err := client.Get(server.URL + path)
		equal(t, "the error", err, nil)
		_, err = io.Copy(io.Discard, reply.Body)
		reply.Body.Close()
		equal(t, path+" is read whole", err == nil, whole)
	}
}

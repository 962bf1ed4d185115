package main_test

import (
	"bufio"
	encoding "encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

const (
	mib = 1 << 20
	// small is a cap, in MiB, for a process that should hold no large body.
	small = 512
	// builtIn makes the router tokenize, as it does before a real engine.
	builtIn = "--tokenizer=" + builtin.Model
)

// long reports whether to run the slow forms too: full sizes, and time limits at their real length.
func long() bool { return os.Getenv("STOKER_TEST_LONG") != "" }

// sized returns a chat of exactly n bytes.
func sized(n int) string {
	room := n - len(chat(""))
	return chat(strings.Repeat(" the", room/4) + strings.Repeat(".", room%4))
}

type endless struct{}

func (endless) Read(b []byte) (int, error) { return len(b), nil }

// dial connects to a port and sends the start of a request.
func (p *process) dial(url, text string) net.Conn {
	p.t.Helper()
	c, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
	if err != nil {
		p.t.Fatal(err)
	}
	p.t.Cleanup(func() { c.Close() })
	_ = c.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(c, text) // A refusal may cut it short.
	return c
}

func head(length int) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n", chatPath, length)
}

func answer(c net.Conn) reply {
	response, err := http.ReadResponse(bufio.NewReader(c), nil)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return reply{response.StatusCode, response.Header, string(body)}
}

// flood sends a chunked body that never ends, and returns the reply.
func (p *process) flood(url, path string) reply {
	c := p.dial(url, "POST "+path+" HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n10000000000\r\n")
	go func() { _, _ = io.Copy(c, endless{}) }() // Until the connection closes.
	return answer(c)
}

func (b binary) bodySize(t *testing.T) {
	p := b.serve(t, 1280, counter(t), builtIn)
	for _, n := range []int{30_000_000, 64 * mib} {
		p.want(p.chat(sized(n)), 200, fmt.Sprint(n))
		t.Logf("%d bytes: %.0f MiB of heap", n, p.metric("go_memstats_heap_sys_bytes")/mib)
	}
	const limit = "limit of 67108864 bytes (--max-body)"
	for _, n := range []int{64*mib + 1, 1 << 40} {
		p.want(answer(p.dial(p.url, head(n))), 413, limit) // Before a byte of it is sent.
	}
	p.want(p.flood(p.url, chatPath), 413, limit)
	p.want(p.chat(chat("hi")), 200, "")
}

func (b binary) bodiesHeld(t *testing.T) {
	arrived, release := make(chan bool, 100), make(chan bool)
	engine := newEngine(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		arrived <- true
		select {
		case <-release:
		case <-r.Context().Done():
		}
	})
	engine.Start()
	p := b.serve(t, small, "--worker="+engine.URL, "--max-body=4MiB", "--max-body-memory=16MiB")
	var held sync.WaitGroup
	body := sized(4 * mib)
	for range 4 {
		held.Go(func() { p.want(p.chat(body, "X-Stoker-Worker", strings.TrimPrefix(engine.URL, "http://")), 200, "") })
	}
	p.await("four bodies to be held", func() bool { return len(arrived) == 4 })
	const limit = "limit of 16777216 bytes of requests held at once (--max-body-memory)"
	for range 200 {
		p.want(answer(p.dial(p.url, head(4*mib))), 429, limit)
	}
	got := p.chat(chat("hi"))
	if p.want(got, 429, limit); got.header.Get("Retry-After") == "" {
		t.Error("there is no Retry-After")
	}
	close(release)
	held.Wait()
	p.want(p.chat(body), 200, "")
}

// Clients that announce a body and send none of it hold neither memory nor the others' allowance.
func (b binary) promisedBodies(t *testing.T) {
	p := b.serve(t, small, counter(t), "--max-connections=1000")
	for range 600 {
		// The router says to continue once it has begun to read.
		p.want(answer(p.dial(p.url, strings.Replace(head(64*mib), "Host", "Expect: 100-continue\r\nHost", 1))), 100, "")
	}
	p.want(p.chat(sized(mib)), 200, fmt.Sprint(mib))
}

// The shapes of body that cost the most to read for their size.
func (b binary) costlyBodies(t *testing.T) {
	size, mebibytes := mib, 768
	if long() {
		size, mebibytes = 64*mib, 2560
	}
	fill := func(before, unit, after string) string {
		n := (size - len(before) - len(after)) / len(unit)
		if strings.HasSuffix(before, `"content":[`) {
			n = min(n, 1_000_000) // With more, the parts are not read at all.
		}
		return before + strings.Repeat(unit, n) + after
	}
	const text, end = `{"messages":[{"role":"user","content":"`, `"}]}`
	for _, c := range [][3]string{
		{text, "x", end},
		{text, " ", end},
		{text, "~ ", end},
		{text, `\u00e9`, end},
		{text, "<|im_end|>", end},
		{`{"messages":[`, `{"role":"user"},`, `{}]}`},
		{`{"messages":[{"role":"user","content":[`, `"a",`, `"a"]}]}`},
		{`{"messages":[{"role":"user","content":"a"}],"tools":[{"function":{"parameters":{"a":[`, `0,`, `0]}}}]}`},
		{`{`, `"a":{},`, `"a":0}`},
		{`{"prompt":[`, `1,`, `1]}`},
		{`{"prompt":[`, `"a",`, `"a"]}`},
	} {
		t.Run(c[1], func(t *testing.T) {
			p := b.serve(t, mebibytes, counter(t), builtIn)
			path, body := chatPath, fill(c[0], c[1], c[2])
			if strings.Contains(c[0], "prompt") {
				path = "/v1/completions"
			}
			p.want(p.send(http.MethodPost, p.url+path, strings.NewReader(body)), 200, fmt.Sprint(len(body)))
			t.Logf("%4.0f MiB of heap, %.1f s of CPU", p.metric("go_memstats_heap_sys_bytes")/mib, p.metric("process_cpu_seconds_total"))
		})
	}
}

// Each of these takes some 90 MiB to read, so they fit only if they take turns.
func (b binary) costlyBodiesAtOnce(t *testing.T) {
	p := b.serve(t, 896, counter(t), builtIn)
	body := `{"messages":[{"role":"user","content":[` + strings.Repeat(`"a",`, 120_000) + `"a"]}]}`
	var clients sync.WaitGroup
	for range 16 {
		clients.Go(func() { p.want(p.chat(body), 200, fmt.Sprint(len(body))) })
	}
	clients.Wait()
	t.Logf("%4.0f MiB of heap", p.metric("go_memstats_heap_sys_bytes")/mib)
}

func (b binary) jsonDepth(t *testing.T) {
	p := b.serve(t, small, counter(t), builtIn)
	nested := func(depth int) string { // The template walks all of it.
		return `{"messages":[{"role":"user","content":"hi"}],"tools":[{"function":{"name":"f","parameters":` +
			strings.Repeat(`{"a":`, depth-4) + "0" + strings.Repeat("}", depth-4) + "}}]}"
	}
	p.want(p.chat(nested(256)), 200, "")
	for _, body := range []string{nested(257), strings.Repeat("[", 16*mib)} {
		p.want(p.chat(body), 400, "nested more than 256 deep")
	}
}

func (b binary) headerSize(t *testing.T) {
	p := b.serve(t, small, counter(t))
	p.want(p.chat(chat("hi"), "Cookie", strings.Repeat("a", 65000)), 200, "")
	for _, url := range []string{p.url, p.adminURL} {
		for _, start := range []string{"GET /", "GET / HTTP/1.1\r\nCookie: "} {
			c := p.dial(url, start)
			go func() { _, _ = io.WriteString(c, strings.Repeat("a", 16*mib)) }()
			p.want(answer(c), 431, "limit of 65536 bytes")
		}
	}
}

func (b binary) slowClients(t *testing.T) {
	if !long() {
		t.Log("the time limits take five minutes: set STOKER_TEST_LONG")
		return
	}
	p := b.serve(t, small, counter(t))
	body := chat("hi")
	request := head(len(body)) + body
	var clients sync.WaitGroup
	for _, c := range []struct {
		first  int
		pause  time.Duration
		status int
		text   string
	}{
		{20, 27 * time.Second, 200, ""},
		{20, time.Hour, 408, "headers did not arrive within 30s"},
		{len(request) - 1, 295 * time.Second, 200, ""},
		{len(request) - 1, time.Hour, 408, "body did not arrive within 5m"},
	} {
		conn := p.dial(p.url, request[:c.first])
		_ = conn.SetDeadline(time.Now().Add(6 * time.Minute))
		rest := time.AfterFunc(c.pause, func() { _, _ = io.WriteString(conn, request[c.first:]) })
		defer rest.Stop()
		clients.Go(func() { p.want(answer(conn), c.status, c.text) })
	}
	clients.Wait()
}

func (b binary) connections(t *testing.T) {
	p := b.serve(t, small, counter(t), "--max-connections=50")
	request := head(len(chat("hi"))) + chat("hi")
	for range 50 {
		p.want(answer(p.dial(p.url, request)), 200, "")
	}
	for range 500 {
		c := p.dial(p.url, request)
		p.want(answer(c), 503, "limit of 50 connections (--max-connections)")
		c.Close()
	}
	p.want(answer(p.dial(p.url, "GET /health HTTP/1.1\r\nHost: h\r\n\r\n")), 200, "")
	p.want(p.admin("/workers"), 200, "ready")
}

func (b binary) eventSize(t *testing.T) {
	publisher, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer publisher.Close()
	p := b.serve(t, 768, counter(t)+",block-size=16,replay=off,events=tcp://"+publisher.Addr().String())
	c, err := publisher.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	go func() { _, _ = io.Copy(io.Discard, c) }()
	// A ZMTP 3.0 greeting, and the READY command of a publisher.
	fmt.Fprintf(c, "\xff%8s\x7f\x03\x00NULL%s\x04\x19\x05READY\x0bSocket-Type\x00\x00\x00\x03PUB", "", make([]byte, 48))
	begin := func(sequence, size uint64) {
		frames := encoding.BigEndian.AppendUint64([]byte("\x01\x00\x01\x08"), sequence)
		_, _ = c.Write(encoding.BigEndian.AppendUint64(append(frames, 2), size))
	}
	// A batch of one event, which has a long field that no engine has today.
	const size = 32*mib - 8
	start := "\x92\x00\x91\x82\xa4type\xb0AllBlocksCleared\xa1x\xc6"
	padding := size - len(start) - 4
	begin(0, size)
	_, _ = c.Write(append(encoding.BigEndian.AppendUint32([]byte(start), uint32(padding)), make([]byte, padding)...))
	applied := regexp.MustCompile(`result="applied".*} 1\n`)
	p.await("the batch to be applied", func() bool { return applied.MatchString(p.admin("/metrics").body) })
	begin(1, 1<<40)
	p.awaitLog("the limit is 33554432 bytes")
	p.want(p.chat(chat("hi")), 200, "")
}

func (b binary) templateWork(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, builtin.Files()); err != nil {
		t.Fatal(err)
	}
	accesstest.Write(t, filepath.Join(dir, "chat_template.jinja"),
		`{% for i in range(turns or 1) %}{% for j in range(turns or 1) %}{% endfor %}{% endfor %}{{ messages[0].content * (copies or 1) }}`)
	local := regexp.MustCompile(`method="local".*} [1-9]`)
	with := func(options string) string {
		return `{"messages":[{"role":"user","content":"hi"}],"chat_template_kwargs":{` + options + `}}`
	}
	for _, c := range []struct{ under, over, limit string }{
		{`"turns":1900`, `"turns":99999`, "more than 8388608 steps"},
		{`"copies":500000`, `"copies":50000000`, "more than 1 MiB plus 8 times the request"},
		{`"copies":1`, `"copies":99999999999`, "more than 268435456 bytes"},
	} {
		p := b.serve(t, 1024, counter(t), "--tokenizer="+dir)
		p.await("a render just under the limit", func() bool {
			p.want(p.chat(with(c.under)), 200, "")
			return local.MatchString(p.admin("/metrics").body)
		})
		if strings.Contains(p.log(), "template") {
			t.Error("the template failed under the limit")
		}
		p.want(p.chat(with(c.over)), 200, "") // The engine has its own template.
		p.awaitLog(c.limit)
	}
}

// Nothing that a client writes becomes a label, so no client can add a series.
func (b binary) labelValues(t *testing.T) {
	p := b.serve(t, small, counter(t), "--api-key=key,pin")
	series := func(from, to int) int {
		for i := from; i < to; i++ {
			name := fmt.Sprint("invented", i, strings.Repeat("x", i))
			key := []string{"X-Api-Key", "key"}
			p.want(p.chat(chat("hi"), "X-Api-Key", name), 401, "")
			p.want(p.chat(`{"model":"`+name+`"}`, key...), 404, "")
			p.want(p.chat(chat("hi"), "X-Api-Key", "key", "X-Stoker-Worker", name), 400, "")
			p.want(p.chat(`{"cache_salt":"`+name+`"}`, "X-Api-Key", "key", "X-Stoker-Tenant", name), 200, "")
			p.want(p.send(http.MethodGet, p.url+"/v1/responses/"+name, nil, key...), 404, "")
			p.want(p.send(strings.ToUpper(name), p.url+"/"+name, nil, key...), 404, "")
		}
		page := p.admin("/metrics").body
		if strings.Contains(strings.ToLower(page), "invented") {
			t.Error("a client's text is in the metrics")
		}
		return strings.Count(page, "\n")
	}
	// A few series appear with time alone.
	if before, after := series(0, 3), series(3, 200); after > before+50 {
		t.Errorf("the metrics grew from %d lines to %d", before, after)
	}
}

func (b binary) adminBodies(t *testing.T) {
	router := b.serve(t, small, counter(t), "--max-body=1MiB")
	router.want(router.send(http.MethodPost, router.adminURL+"/explain", strings.NewReader(sized(mib))), 200, "chosen")
	router.want(router.flood(router.adminURL, "/explain"), 413, "limit of 1048576 bytes")
	router.want(router.flood(router.adminURL, "/workers"), 413, "limit of 65536 bytes")

	store := b.store(t)
	hashes := `{"sequence_hashes":[1` + strings.Repeat(`,"18446744073709551615"`, 180_000) + `]}`
	store.want(store.send(http.MethodPost, store.adminURL+"/pools/host/reset", strings.NewReader(hashes)), 200, "not_found")
	store.want(store.flood(store.adminURL, "/pools/host/reset"), 413, "limit of 4194304 bytes")
}

func (b binary) store(t *testing.T, flags ...string) *process {
	dir, err := os.MkdirTemp("", "store") // A socket's path must be short.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return b.start(t, small, append([]string{"store", "--socket", filepath.Join(dir, "socket"), "--admin=127.0.0.1:0", "--host-size=16MiB"}, flags...)...)
}

package openapi_test

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/admin/openapi"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/store/control"
	"github.com/stoker-llm/stoker/internal/store/storetest"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

var update = flag.Bool("update", false, "write the OpenAPI files")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestFilesAreCurrent(t *testing.T) {
	for name, port := range map[string]api{"router.json": router, "store.json": store} {
		want := must(port.generate())
		if err := must(openapi3.NewLoader().LoadFromData(want)).Validate(t.Context()); err != nil {
			t.Errorf("%s: %v", name, err)
		}
		if *update {
			if err := os.WriteFile(name, want, 0o644); err != nil {
				t.Fatal(err)
			}
		} else if !bytes.Equal(must(os.ReadFile(name)), want) {
			t.Errorf("%s is out of date: run go generate ./internal/admin/openapi", name)
		}
	}
}

func TestFilesAndHandlersHaveTheSameRoutes(t *testing.T) {
	for file, patterns := range map[openapi.File][]string{openapi.Router: admin.Patterns(), openapi.Store: control.Patterns()} {
		doc := must(openapi3.NewLoader().LoadFromData([]byte(file)))
		for _, pattern := range patterns {
			method, path := route(pattern)
			if item := doc.Paths.Value(path); item == nil || item.GetOperation(method) == nil {
				t.Errorf("%s lacks %s: add it to routes_test.go, and run go generate ./internal/admin/openapi", doc.Info.Title, pattern)
			} else {
				item.SetOperation(method, nil)
			}
		}
		for path, item := range doc.Paths.Map() {
			for method := range item.Operations() {
				t.Errorf("%s has %s %s, which no handler serves", doc.Info.Title, method, path)
			}
		}
	}
}

func TestDescriptionsAreOfFieldsThatExist(t *testing.T) {
	files := string(must(router.generate())) + string(must(store.generate()))
	for name, text := range descriptions {
		if !strings.Contains(files, text) {
			t.Errorf("no schema has %s", name)
		}
	}
}

const token = "an-admin-token"

// A checker calls an admin port, and holds each reply against the file that the port serves.
type checker struct {
	t   *testing.T
	url string
	doc *openapi3.T
	// operations finds a request's operation as the port finds its handler.
	operations *http.ServeMux
	succeeded  map[string]bool
}

func newChecker(t *testing.T, port api, url string) *checker {
	req := must(http.NewRequest(http.MethodGet, url+"/openapi.json", nil))
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	c := &checker{t, url, must(openapi3.NewLoader().LoadFromIoReader(resp.Body)), http.NewServeMux(), map[string]bool{}}
	// The file leaves room for later fields, but today's replies must have none that it lacks.
	for _, schema := range c.doc.Components.Schemas {
		schema.Value.WithoutAdditionalProperties()
		for _, property := range schema.Value.Properties {
			if len(property.Value.Properties) > 0 {
				property.Value.WithoutAdditionalProperties()
			}
		}
	}
	for _, o := range port.operations {
		c.operations.Handle(o.pattern, http.NotFoundHandler())
	}
	t.Cleanup(func() {
		for _, o := range port.operations {
			if !c.succeeded[o.pattern] {
				t.Errorf("no call of %s succeeded", o.pattern)
			}
		}
	})
	return c
}

// call sends a request such as "POST /path body", checks the reply against the file, and returns it.
func (c *checker) call(request string, headers ...string) (status int, body string) {
	c.t.Helper()
	parts := append(strings.SplitN(request, " ", 3), "")
	req := must(http.NewRequest(parts[0], c.url+parts[1], strings.NewReader(parts[2])))
	req.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"application/json"}}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		c.t.Fatal(err)
	}
	defer resp.Body.Close()
	data := must(io.ReadAll(resp.Body))

	_, pattern := c.operations.Handler(req)
	method, path := route(pattern)
	item := c.doc.Paths.Value(path)
	input := &openapi3filter.RequestValidationInput{
		Request: req, Route: &routers.Route{Spec: c.doc, PathItem: item, Operation: item.GetOperation(method)}, Options: &openapi3filter.Options{IncludeResponseStatus: true},
	}
	err = openapi3filter.ValidateResponse(c.t.Context(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: input, Status: resp.StatusCode, Header: resp.Header, Body: io.NopCloser(bytes.NewReader(data)), Options: input.Options,
	})
	if taken := input.Route.Operation.RequestBody; err == nil && taken != nil && resp.StatusCode < 300 {
		req.Body = must(req.GetBody())
		err = openapi3filter.ValidateRequestBody(c.t.Context(), input, taken.Value)
	}
	if err != nil {
		c.t.Errorf("%.100s: %d %.300s: %.600v", request, resp.StatusCode, data, err)
	}
	c.succeeded[pattern] = c.succeeded[pattern] || resp.StatusCode < 300
	return resp.StatusCode, string(data)
}

func (c *checker) want(status int, request string) string {
	c.t.Helper()
	got, body := c.call(request)
	if got != status {
		c.t.Errorf("%.100s: got %d %.300s, want %d", request, got, body, status)
	}
	return body
}

// await repeats a request until its reply holds a text.
func (c *checker) await(request, text string) {
	c.t.Helper()
	testenv.Await(c.t, text+" from "+request, func() bool {
		_, body := c.call(request)
		if c.t.Failed() {
			c.t.Fatalf("%s gave %.500s", request, body)
		}
		return strings.Contains(body, text)
	})
}

// checkGuard finds that the routes that need a token are those that the file says.
func (c *checker) checkGuard(port api) {
	for _, o := range port.operations {
		method, path := route(o.pattern)
		request := method + " " + regexp.MustCompile(`\{\w+\}`).ReplaceAllString(path, "x")
		if status, _ := c.call(request, "Authorization", ""); (status != http.StatusUnauthorized) != o.open {
			c.t.Errorf("with no token, %s gets %d", request, status)
		}
		c.call(request, "Sec-Fetch-Site", "cross-site")
	}
}

func TestTheRoutersRepliesFitItsFile(t *testing.T) {
	config := server.DefaultConfig().OnFreePorts()
	config.Log, config.Proxy.MaxBody = slog.New(slog.DiscardHandler), 1<<10
	config.AdminAccess.Tokens = must(access.AdminToken("--admin-token", token))
	running := must(server.Start(config))
	defer running.Close()
	c := newChecker(t, router, running.AdminURL)
	c.checkGuard(router)
	// Empty lists must be lists.
	lists := []string{"GET /workers", "GET /misses", "GET /diagnosis", "GET /scale", "GET /profile", "GET /activity", "GET /activity?window=24h", "GET /decisions", "GET /metrics", "GET /openapi.json"}
	for _, request := range lists {
		c.want(200, request)
	}
	const chat = `{"model":"stoker-mock","stream":true,"max_tokens":2,"messages":[{"role":"user","content":"Hi"}]}`
	c.want(503, "POST /explain "+chat)
	c.want(503, "GET /scale/keda")

	for id, config := range map[string]mock.Config{"a": {NoDelay: true}, "b": {NoDelay: true, NoEvents: true}} {
		worker := must(mock.Start(config))
		defer worker.Close()
		add := fmt.Sprintf(`POST /workers {"spec":"%s,id=%s"}`, worker.URL(), id)
		c.want(201, add)
		c.want(409, add)
		c.await("POST /explain "+chat, `"id":"`+id+`"`)
	}
	for _, body := range append(slices.Repeat([]string{chat}, 20), "{") {
		resp, err := http.Post(running.URL+"/v1/chat/completions", "application/json", strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		must(io.Copy(io.Discard, resp.Body))
		resp.Body.Close()
	}
	c.await("GET /activity", `"p50"`)
	c.await("GET /decisions", `"ttft_ms"`)
	c.await("GET /misses", `"id"`)
	c.await("GET /diagnosis", `"cure"`)
	c.await("GET /scale/keda", `"wanted":2`)
	c.await("GET /profile", `"prefill_pace"`)
	c.want(404, "GET /profile?model=absent")
	c.want(404, "GET /scale/keda?model=absent")
	c.want(400, "GET /scale/keda?role=absent")
	for _, request := range lists {
		c.want(200, request)
	}
	c.want(200, "GET /"+regexp.MustCompile(`assets/[\w.]+`).FindString(c.want(200, "GET /")))
	c.want(404, "GET /assets/absent")
	c.want(400, "GET /activity?window=1y")
	c.want(400, `POST /workers {"spec":"ftp://a"}`)
	c.want(413, "POST /workers "+strings.Repeat(" ", 65<<10))
	c.want(400, "POST /explain {")
	c.want(404, "POST /explain "+strings.Replace(chat, "mock", "absent", 1))
	c.want(413, "POST /explain "+strings.Repeat(" ", 2<<10))
	c.want(400, "DELETE /workers/a?grace=soon")
	c.want(404, "DELETE /workers/absent")
	c.call("DELETE /workers/a?grace=1s")
	c.want(200, "POST /undrain/a")
	c.want(404, "POST /undrain/absent")
}

func TestTheStoresRepliesFitItsFile(t *testing.T) {
	running := storetest.Start(t, true)
	worker := must(mock.Start(mock.Config{NoDelay: true}))
	defer worker.Close()
	controller := &control.Controller{Store: running.Store, Workers: []engine.Spec{must(engine.ParseSpec(worker.URL()))}}
	port := must(access.Admin{Tokens: must(access.AdminToken("--admin-token", token))}.Listen("127.0.0.1:0", slog.New(slog.DiscardHandler)))
	go port.Serve(controller.Handler())
	defer port.Close()
	c := newChecker(t, store, port.URL)
	c.checkGuard(store)

	connector := running.Connect(wire.Engine{})
	connector.Put(1, 2, 3)
	release := connector.Pin(1)
	hashes := kv.AppendSequence(nil, []kv.LocalHash{1, 2, 3})
	for _, request := range []string{
		"GET /pools", "GET /pools/device", "GET /pools/host", "GET /pools/G3", "GET /live", "GET /metrics", "GET /openapi.json", "POST /pools/device/reset",
		fmt.Sprintf(`POST /pools/host/reset {"sequence_hashes":["%d",%d,7]}`, hashes[0], hashes[2]),
		`POST /pools/device/reset {"sequence_hashes":[7]}`,
	} {
		c.want(200, request)
	}
	c.want(409, "POST /pools/host/reset")
	c.want(409, "POST /pools/reset")
	release()
	c.want(200, "POST /pools/host/reset")
	c.want(200, "POST /pools/reset")
	c.want(404, "GET /pools/tape")
	c.want(400, "POST /pools/host/reset {")
	c.want(400, `POST /pools/reset {"sequence_hashes":[7]}`)
	worker.Close()
	c.want(502, "POST /pools/device/reset")
	c.want(200, "GET /pools")
}

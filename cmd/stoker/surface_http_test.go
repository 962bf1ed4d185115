package main_test

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// wildcard matches a variable part of a route. Its name is no part of the surface.
var wildcard = regexp.MustCompile(`\{\w*(\.\.\.)?\}`)

// plainRoute writes a pattern of http.ServeMux or OpenAPI as the list has it.
func plainRoute(pattern string) string {
	return wildcard.ReplaceAllString(strings.ReplaceAll(pattern, "{$}", ""), "{}")
}

// gist returns a reply's status, and its error's message or else its body.
func gist(r reply) string {
	return fmt.Sprint(r.status, " ", cmp.Or(gjson.Get(r.body, "error.message").Str, r.body))
}

// findRoutes tries each route on each port. One that a wildcard of the port would answer anyway is left out.
func findRoutes(s *survey) {
	routes := s.candidates(`(GET|POST|PUT|PATCH|DELETE) /[\w/{}.$-]*`)
	for port, base := range map[string]string{
		"front": s.router.url, "admin": s.router.adminURL, "agent": s.agent.adminURL, "store": s.store.adminURL, "mock": s.engineURL,
	} {
		var served []string
		for _, route := range routes {
			route = plainRoute(route)
			method, path, _ := strings.Cut(strings.ReplaceAll(route, "{}", "x"), " /")
			var last reply
			ask := func(path string) string {
				last = s.request(method, base+"/"+path, "{}")
				return gist(last)
			}
			if len(known([]string{path}, ask)) > 0 && last.status != http.StatusMethodNotAllowed && last.status != 0 {
				served = append(served, route)
			}
		}
		for _, route := range served {
			covers := func(other string) bool {
				return other != route && regexp.MustCompile("^"+strings.ReplaceAll(other, "{}", "[^/]+")+"$").MatchString(route)
			}
			if !slices.ContainsFunc(served, covers) || slices.Contains(s.released, port+" "+route) {
				s.add("%s %s", port, route)
			}
		}
	}
}

// findHeaders takes a request's header to be known if the router refuses a bad value, or else keeps it from the engine.
func findHeaders(s *survey) {
	for name := range s.generate().header {
		if strings.HasPrefix(name, "X-Stoker-") {
			s.add("%s is in replies", name)
		}
	}
	for _, name := range s.candidates(`X-Stoker(-[A-Z][a-z]*)+`) {
		got := s.generate(name, "no-such-value")
		refused, passed := got.status >= http.StatusBadRequest, got.header["X-Engine-Got"]
		if refused {
			s.add("%s is checked in requests", name)
		}
		if refused || len(passed) > 0 && !slices.Contains(passed, name) {
			s.add("%s is taken from requests", name)
		}
	}
}

// findAgentFields gives each field a value of a type that none has, so that the refusal shows whether the agent reads it.
func findAgentFields(s *survey) {
	names := s.candidates(word)
	for _, probe := range []struct{ path, item, body string }{
		{"/load", "%s", `{%q:[[]]}`},
		{"/events", "%s", `{%q:[[]]}`},
		{"/events", "events[].%s", `{"events":[{%q:[[]]}]}`},
		{"/events", "events[].type = %s", `{"events":[{"type":%q}]}`},
		{"/events", "events[].tier = %s", `{"events":[{"type":"cleared","tier":%q}]}`},
	} {
		ask := func(name string) string {
			return gist(s.request(http.MethodPost, s.agent.adminURL+probe.path, fmt.Sprintf(probe.body, name)))
		}
		for _, name := range known(names, ask) {
			s.add("POST %s request "+probe.item, probe.path, name)
		}
	}
	if got := s.request(http.MethodPost, s.agent.adminURL+"/load", `{}`); got.status != http.StatusNoContent {
		s.Errorf("pushing a load gave %s", gist(got))
	}
	s.addFields("GET /load reply ", s.get(s.agent, "/load"))
	s.addFields("error ", s.request(http.MethodPost, s.agent.adminURL+"/load", "[").body)
}

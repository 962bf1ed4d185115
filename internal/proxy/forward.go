package proxy

import (
	"fmt"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// forwardedMethods are those that a path of Config.Forward takes.
var forwardedMethods = []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete}

// plainPath has no wildcard, escape or query, so it has one meaning for the router, for the engine and for any proxy between them.
var plainPath = regexp.MustCompile(`^(/[\w.~:@-]+)+$`)

const maxForwardedPath = 200

// CheckForward says why a path cannot be in Config.Forward.
func CheckForward(route string) error {
	switch {
	case !plainPath.MatchString(route) || path.Clean(route) != route || len(route) > maxForwardedPath:
		return fmt.Errorf("%.200q is not an exact path such as /v1/classify, with no wildcard, query or slash at its end", route)
	case route == "/health" || route == "/live" || strings.HasPrefix(route+"/", "/v1/models/"):
		return fmt.Errorf("the router answers %s itself", route)
	}
	return nil
}

// withForwarded returns the router's endpoints, and those of these paths. A path that
// the router knows is left as it is, so that a flag goes on working once its route is built in.
func withForwarded(paths []string) []endpoint {
	all := slices.Clone(endpoints)
	for _, route := range paths {
		if !slices.ContainsFunc(all, func(e endpoint) bool { return e.path() == route }) {
			for _, method := range forwardedMethods {
				all = append(all, endpoint{method + " " + route, prompt.Other, openAI, unknown | metered | mayBeUnnamed})
			}
		}
	}
	return all
}

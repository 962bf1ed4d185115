package admin

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/stoker-llm/stoker/internal/observe/activity"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

func (a admin) dashboardRoutes() []resource {
	return []resource{
		{"GET /{$}", http.HandlerFunc(serveDashboard)},
		{"GET /assets/{file}", http.HandlerFunc(serveDashboard)},
		{"GET /activity", httpjson.Handler(a.activity)},
		{"GET /decisions", httpjson.Handler(a.decisions)},
	}
}

func serveDashboard(w http.ResponseWriter, r *http.Request) {
	if !servePage(w, r) {
		httpjson.Error(w, http.StatusNotFound, fmt.Errorf("the dashboard has no file %.200q", r.URL.Path))
	}
}

func (a admin) activity(r *http.Request) (int, any) {
	summary, err := a.Activity.Summary(r.URL.Query().Get("window"))
	if err != nil {
		return http.StatusBadRequest, err
	}
	return http.StatusOK, summary
}

func (a admin) decisions(r *http.Request) (int, any) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	switch id := query.Get("id"); {
	case err != nil: // The id would be dropped, and the reply would be of other requests.
		return http.StatusBadRequest, errors.New("the query is malformed; write an id's semicolons as %3B")
	case !query.Has("id"):
		return http.StatusOK, a.Activity.Decisions()
	case id == "" || len(id) > activity.MaxID:
		return http.StatusBadRequest, fmt.Errorf("a request's id has from 1 to %d bytes, not %d", activity.MaxID, len(id))
	default:
		id = strings.ReplaceAll(id, " ", "+") // An id may have a plus, and never a space.
		return http.StatusOK, a.Activity.Find(id, a.Running(id))
	}
}

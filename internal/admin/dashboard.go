package admin

import (
	"fmt"
	"net/http"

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

func (a admin) decisions(*http.Request) (int, any) { return http.StatusOK, a.Activity.Decisions() }

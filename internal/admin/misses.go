package admin

import (
	"net/http"

	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

// A Diagnosis is the reply of GET /diagnosis.
type Diagnosis struct {
	Findings []diagnose.Finding `json:"findings"`
}

func (a admin) missRoutes() []resource {
	return []resource{
		{"GET /misses", httpjson.Handler(func(*http.Request) (int, any) { return http.StatusOK, a.Doctor.Misses() })},
		{"GET /diagnosis", httpjson.Handler(func(*http.Request) (int, any) { return http.StatusOK, Diagnosis{a.Doctor.Findings()} })},
	}
}

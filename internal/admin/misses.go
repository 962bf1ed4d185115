package admin

import (
	"net/http"

	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

// A Diagnosis is the reply of GET /diagnosis.
type Diagnosis struct {
	Findings []diagnose.Finding `json:"findings"`
	// Asleep lists the models that have no worker until a request wakes one. It is nil unless models may sleep.
	Asleep []string `json:"asleep,omitzero"`
}

func (a admin) missRoutes() []resource {
	return []resource{
		{"GET /misses", httpjson.Handler(func(*http.Request) (int, any) { return http.StatusOK, a.Doctor.Misses() })},
		{"GET /diagnosis", httpjson.Handler(func(*http.Request) (int, any) {
			return http.StatusOK, Diagnosis{a.Doctor.Findings(), a.Doctor.Asleep()}
		})},
	}
}

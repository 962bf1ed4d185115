package admin

import (
	"net/http"

	"github.com/stoker-llm/stoker/internal/observe/diagnose"
)

// A Diagnosis is the reply of GET /diagnosis.
type Diagnosis struct {
	Findings []diagnose.Finding `json:"findings"`
}

func (a admin) missRoutes() []resource {
	return []resource{
		{"GET /misses", handler(func(*http.Request) (int, any) { return http.StatusOK, a.Doctor.Misses() })},
		{"GET /diagnosis", handler(func(*http.Request) (int, any) { return http.StatusOK, Diagnosis{a.Doctor.Findings()} })},
	}
}

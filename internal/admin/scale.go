package admin

import (
	"errors"
	"net/http"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/observe/scale/live"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

// A Scale is the reply of GET /scale.
type Scale struct {
	Models []live.Size `json:"models"`
}

// Replicas is the reply of GET /scale/keda.
type Replicas struct {
	Wanted int `json:"wanted"`
}

func (a admin) scaleRoutes() []resource {
	return []resource{
		{"GET /scale", httpjson.Handler(func(*http.Request) (int, any) { return http.StatusOK, Scale{a.Scaler.Sizes()} })},
		{"GET /scale/keda", httpjson.Handler(a.replicas)},
	}
}

// replicas answers KEDA's metrics-api scaler, which takes any status but 200 for an error and then changes nothing.
func (a admin) replicas(r *http.Request) (int, any) {
	model, role := r.URL.Query().Get("model"), r.URL.Query().Get("role")
	if _, err := gauge.ParseRole(role); err != nil && role != "" {
		return http.StatusBadRequest, err
	}
	wanted, err := a.Scaler.Replicas(model, role)
	switch {
	case errors.Is(err, live.ErrAmbiguous):
		return http.StatusBadRequest, err
	case errors.Is(err, live.ErrUnknown):
		return http.StatusNotFound, err
	case err != nil:
		return http.StatusServiceUnavailable, err
	}
	return http.StatusOK, Replicas{wanted}
}

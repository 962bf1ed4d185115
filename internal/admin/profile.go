package admin

import (
	"errors"
	"net/http"

	"github.com/stoker-llm/stoker/internal/observe/profile"
)

func (a admin) profile(r *http.Request) (int, any) {
	name := r.URL.Query().Get("model")
	p, err := profile.Of(a.Fleet.Router.Learned(), name)
	switch {
	case err == nil:
		return http.StatusOK, p
	case name == "": // A GET with no query always answers.
		return http.StatusOK, profile.Profile{Problem: err.Error()}
	case errors.Is(err, profile.ErrUnknown):
		return http.StatusNotFound, err
	}
	return http.StatusServiceUnavailable, err
}

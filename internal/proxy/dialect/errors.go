package dialect

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"
)

// clientErrors gives the status for each name that the APIs have for an error that is not the server's.
var clientErrors = map[string]int{
	"invalid_request_error": http.StatusBadRequest, "invalid_prompt": http.StatusBadRequest, "context_length_exceeded": http.StatusBadRequest,
	"BadRequestError":      http.StatusBadRequest,
	"authentication_error": http.StatusUnauthorized, "permission_error": http.StatusForbidden,
	"not_found_error": http.StatusNotFound, "request_too_large": http.StatusRequestEntityTooLarge,
	"rate_limit_error": http.StatusTooManyRequests, "rate_limit_exceeded": http.StatusTooManyRequests,
}

// ErrorStatus returns the 4xx status that an error of any API stands for, or else 502.
func ErrorStatus(data string) int {
	for _, path := range []string{"error.code", "response.error.code", "code", "error.type", "type"} {
		code := gjson.Get(data, path)
		switch status := cmp.Or(int(code.Int()), clientErrors[code.Str]); status / 100 {
		case 4:
			return status
		case 5:
			return http.StatusBadGateway
		}
	}
	return http.StatusBadGateway
}

// IsError knows the error of any API, as an event or as a whole reply. Older engines send the error's own members flat.
func IsError(data string) bool {
	if !strings.Contains(data, `"error"`) && !strings.HasPrefix(data, `{"detail":`) {
		return false
	}
	for key, value := range gjson.Parse(data).ForEach {
		switch key.Str {
		case "error", "detail":
			if value.IsObject() || value.Str != "" {
				return true
			}
		case "type", "object":
			if value.Str == "error" || value.Str == "response.failed" {
				return true
			}
		}
	}
	return false
}

// IsAborted reports whether an unstreamed chat or completion was cut off by its engine, as at a shutdown.
func IsAborted(reply string) bool {
	return strings.Contains(reply, `"abort"`) && aborted(gjson.Get(reply, `choices.#(finish_reason=="abort")`))
}

// aborted is false if the choice has token ids. A client that asks for those is a trainer, and goes on from there itself.
func aborted(choice gjson.Result) bool {
	return choice.Get("finish_reason").Str == "abort" && !choice.Get("token_ids").IsArray()
}

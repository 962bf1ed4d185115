package admin

import "github.com/stoker-llm/stoker/internal/openapi"

func (admin) openAPIRoutes() []resource { return []resource{{"GET /openapi.json", openapi.Router}} }

package catalog

import (
	"context"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
)

// resolve returns the name under which a request for a model is routed, given its lora_path,
// and a snapshot that has that name if any engine does.
func (c *Catalog) resolve(ctx context.Context, s *snapshot, model, adapter string) (string, *snapshot) {
	name := model
	if o := s.names[model]; adapter != "" && o != nil && o.joinsAdapters {
		name = engine.AdapterAlias(model, adapter)
	}
	if s.names[name] == nil && name != "" && len(s.names) > 0 && c.config.LookUp != nil && !c.Expects(time.Now(), name) {
		c.config.LookUp(ctx, func() bool { return c.current.Load().names[name] != nil })
	}
	if s.names[name] == nil {
		s = c.current.Load()
	}
	if s.names[name] != nil {
		return name, s
	}
	// An engine of the base model judges an adapter that none lists. It may have put it aside, and load it again.
	if i := strings.LastIndexByte(model, ':'); i > 0 && s.names[model] == nil && s.names[model[:i]] != nil && s.names[model[:i]].joinsAdapters {
		return model[:i], s
	}
	return model, s
}

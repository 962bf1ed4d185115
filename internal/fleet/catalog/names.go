package catalog

import (
	"context"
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
		s = c.current.Load()
	}
	if s.names[name] == nil { // An engine of the base model judges a lora_path that none lists.
		return model, s
	}
	return name, s
}

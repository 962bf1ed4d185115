package catalog

// Base returns the name of the weights that serve a model or an adapter, or "" if no worker has it.
func (c *Catalog) Base(model string) string {
	if o := c.current.Load().names[model]; o != nil {
		return o.views[0].base
	}
	return ""
}

// ReadyWorkers counts those of each base model. Halves of pairs count only while they can serve together.
func (c *Catalog) ReadyWorkers() map[string]int {
	counts := map[string]int{}
	for base, members := range c.current.Load().members {
		var ready []Worker
		for _, m := range members {
			if m.Ready {
				ready = append(ready, *m.Worker)
			}
		}
		if unready(ready) != nil {
			ready = nil
		}
		counts[base] = len(ready)
	}
	return counts
}

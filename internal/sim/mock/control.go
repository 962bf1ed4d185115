package mock

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/stoker-llm/stoker/internal/prompt"
)

const maxAdapters = 1024

// An adapter is a loaded LoRA adapter. The zero value is the base model.
type adapter struct {
	name, path string
	id         uint
}

func (s *Server) adapterIndex(name string) int {
	return slices.IndexFunc(s.adapters, func(a adapter) bool { return a.name == name })
}

func (s *Server) findModel(name string) (adapter, error) {
	if name == s.config.Model {
		return adapter{}, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.adapterIndex(name); i >= 0 {
		return s.adapters[i], nil
	}
	return adapter{}, missing("model", "The model `%s` does not exist.", name)
}

func (s *Server) loadAdapter(name, path string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case name == "" || path == "":
		return badRequest("", "Both 'lora_name' and 'lora_path' must be provided.")
	case name == s.config.Model || s.adapterIndex(name) >= 0:
		return badRequest("", "The lora adapter '%s' has already been loaded.", name)
	case len(s.adapters) == maxAdapters:
		return badRequest("", "At most %d adapters can be loaded.", maxAdapters)
	}
	s.loads++
	s.adapters = append(s.adapters, adapter{name, path, s.loads})
	return nil
}

func (s *Server) load(c *call) error {
	if _, err := c.parse(prompt.Other); err != nil {
		return err
	}
	name := c.fields["lora_name"].Str
	if err := s.loadAdapter(name, c.fields["lora_path"].Str); err != nil {
		return err
	}
	fmt.Fprintf(c.w, "Success: LoRA adapter '%s' added successfully.", name)
	return nil
}

func (s *Server) unload(c *call) error {
	if _, err := c.parse(prompt.Other); err != nil {
		return err
	}
	name := c.fields["lora_name"].Str
	s.mu.Lock()
	defer s.mu.Unlock()
	i := s.adapterIndex(name)
	if i < 0 {
		return missing("", "The lora adapter '%s' cannot be found.", name)
	}
	s.adapters = slices.Delete(s.adapters, i, i+1)
	fmt.Fprintf(c.w, "Success: LoRA adapter '%s' removed successfully.", name)
	return nil
}

func (s *Server) models(c *call) error {
	card := func(id, root string, parent, context any) object {
		return object{
			"id": id, "object": "model", "created": s.started.Unix(), "owned_by": s.config.Engine,
			"root": root, "parent": parent, "max_model_len": context, "permission": []object{},
		}
	}
	data := []object{card(s.config.Model, cmp.Or(s.config.Tokenizer, s.config.Model), nil, s.config.MaxContext)}
	s.mu.Lock()
	for _, a := range s.adapters {
		data = append(data, card(a.name, a.path, s.config.Model, nil))
	}
	s.mu.Unlock()
	return c.reply(object{"object": "list", "data": data})
}

func (s *Server) resetCache(c *call) error {
	success := true
	for _, r := range s.ranks {
		success = r.reset() && success
	}
	return c.reply(object{"success": success})
}

func (s *Server) eventSources(c *call) error {
	sources := object{}
	for i, r := range s.liveRanks() {
		if r.log == nil {
			continue
		}
		source := object{
			"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": s.config.Events[i], "replay_endpoint": nil,
			"buffer_steps": s.config.ReplayBatches, "hwm": logBatches, "max_queue_size": logBatches, "topic": "",
		}
		if !s.config.NoReplay {
			source["replay_endpoint"] = s.config.Replay[i]
		}
		sources[strconv.Itoa(s.config.FirstRank+i)] = source
	}
	return c.reply(sources)
}

func (s *Server) serverLoad(c *call) error {
	stats := s.Stats()
	return c.reply(object{"server_load": stats.Running + stats.Waiting})
}

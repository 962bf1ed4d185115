package catalog

import (
	"context"
	"log/slog"
	"net/http"
	"slices"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

func TestAServerOfSeveralModelsIsAskedForTokens(t *testing.T) {
	c := New(Config{Changed: func() {}, Log: slog.New(slog.DiscardHandler)})
	defer c.Close()
	c.Publish([]Worker{{
		Config: route.WorkerConfig{ID: "w", Models: []string{"a", "b"}, Space: route.Space{BlockSize: 16}},
		Info:   &engine.Info{Kind: engine.LlamaCpp, Models: []engine.Model{{ID: "a"}, {ID: "b"}}},
		Post: func(context.Context, string, []byte) (int, []byte, error) {
			return http.StatusOK, []byte(`{"tokens":[7,8]}`), nil
		},
		Ready: true, Usable: true, Answers: true,
	}})
	request, err := prompt.Parse(prompt.Completion, []byte(`{"model":"b","prompt":"hi"}`))
	if err != nil {
		t.Fatal(err)
	}
	if tokens, err := c.Tokens(t.Context(), "b", request, nil); err != nil || !slices.Equal(tokens, []uint32{7, 8}) {
		t.Errorf("got %v, %v", tokens, err)
	}
	if tokens, err := c.Tokens(t.Context(), "b", request, []string{"w"}); err == nil {
		t.Errorf("a worker to avoid gave %v", tokens)
	}
}

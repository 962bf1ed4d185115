package main

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"

	"github.com/stoker-llm/stoker/internal/admin"
)

type ctlAdd struct {
	Spec string `arg:"" help:"The engine's URL and any overrides, as for serve --worker."`
}

func (c *ctlAdd) Run(ctx context.Context, ctl *ctlCommand) error {
	body, _ := json.Marshal(map[string]string{"spec": c.Spec}) // Strings always encode.
	return ctl.changeWorker(ctx, "/workers", body)
}

type ctlUndrain struct {
	ID string `arg:"" help:"The id that the worker was drained by."`
}

func (c *ctlUndrain) Run(ctx context.Context, ctl *ctlCommand) error {
	return ctl.changeWorker(ctx, "/undrain/"+url.PathEscape(c.ID), nil)
}

func (c *ctlCommand) changeWorker(ctx context.Context, path string, body []byte) error {
	var worker admin.Worker
	if err := c.askRouter(ctx, http.MethodPost, path, body, &worker); err != nil {
		return err
	}
	return c.print(worker, [][]any{{"WORKER", "STATE"}, {worker.ID, worker.State}})
}

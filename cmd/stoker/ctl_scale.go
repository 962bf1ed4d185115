package main

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/stoker-llm/stoker/internal/admin"
)

type ctlScale struct{}

func (*ctlScale) Run(ctx context.Context, ctl *ctlCommand) error {
	var scale admin.Scale
	if err := ctl.askRouter(ctx, http.MethodGet, "/scale", nil, &scale); err != nil {
		return err
	}
	if len(scale.Models) == 0 {
		return ctl.print(scale, [][]any{{"The router has seen no worker yet."}})
	}
	rows := [][]any{{"MODEL", "ROLE", "WORKERS", "STARTING", "WANTED", "WHY"}}
	var leaving [][]any
	for _, size := range scale.Models {
		rows = append(rows, []any{cmp.Or(size.Model, "-"), cmp.Or(size.Role, "-"), size.Workers, size.Starting, size.Wanted, size.Why})
		if len(size.Leaving) > 0 {
			leaving = append(leaving, []any{"These should leave first: " + strings.Join(size.Leaving, ", ")})
		}
	}
	return ctl.print(scale, rows, leaving)
}

package report

import (
	"fmt"
	"io"
)

// Flags are the command-line flags that shape a report. Embed them in a command.
type Flags struct {
	Objective `embed:""`
	JSON      bool `help:"Print JSON in place of the table."`
}

// Check finds bad flags. Call it before the work starts.
func (f *Flags) Check() error {
	if f.TTFT <= 0 || f.ITL <= 0 {
		return fmt.Errorf("--slo-ttft and --slo-itl must be above 0, not %v and %v", f.TTFT, f.ITL)
	}
	return nil
}

// Write presents the report in every way that the flags ask for.
func (f *Flags) Write(stdout io.Writer, r *Report) error {
	if f.JSON {
		return r.WriteJSON(stdout)
	}
	return r.WriteTable(stdout)
}

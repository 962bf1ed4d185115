package report

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
)

// Flags are the command-line flags that shape a report. Embed them in a command.
type Flags struct {
	Objective `embed:""`
	JSON      bool   `help:"Print JSON in place of the table."`
	Report    string `placeholder:"FILE.html" help:"Also write a self-contained page with plots."`
}

// Check finds bad flags, and a page that could not be written or would replace
// the trace at this path. Call it before the work starts.
func (f *Flags) Check(tracePath string) error {
	if f.TTFT <= 0 || f.ITL <= 0 {
		return fmt.Errorf("--slo-ttft and --slo-itl must be above 0, not %v and %v", f.TTFT, f.ITL)
	}
	if f.Report == "" {
		return nil
	}
	if err := f.Spare("the trace", tracePath); err != nil {
		return err
	}
	_, before := os.Lstat(f.Report)
	file, err := os.OpenFile(f.Report, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	if errors.Is(before, fs.ErrNotExist) {
		defer os.Remove(f.Report)
	}
	return file.Close()
}

// Spare returns an error if the page would replace the input at this path.
func (f *Flags) Spare(input, path string) error {
	page, errPage := os.Stat(f.Report)
	file, errFile := os.Stat(path)
	if errPage == nil && errFile == nil && os.SameFile(page, file) {
		return fmt.Errorf("--report: %s is %s; give the page another name", f.Report, input)
	}
	return nil
}

// Write presents the report in every way that the flags ask for.
func (f *Flags) Write(stdout io.Writer, r *Report) error {
	write := r.WriteTable
	if f.JSON {
		write = r.WriteJSON
	}
	if err := write(stdout); err != nil || f.Report == "" {
		return err
	}
	var page bytes.Buffer
	if err := r.WriteHTML(&page); err != nil {
		return err
	}
	return os.WriteFile(f.Report, page.Bytes(), 0o666)
}

// Chart draws bench/out/performance.svg from the results in bench/out: a bar for
// each row that compares Stoker with a peer.
package main

import (
	"encoding/json"
	"fmt"
	"html"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/stoker-llm/stoker/bench/internal/measure"
)

// The axis is logarithmic, from half the peer's speed to sixteen times it.
const (
	left, perDoubling, rowHeight = 470, 68, 20
	lowest, highest              = 0.5, 16
)

func x(ratio float64) float64 {
	return left + perDoubling*math.Log2(min(max(ratio, lowest), highest)/lowest)
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "chart:", err)
		os.Exit(1)
	}
}

func run() error {
	var bars, axis strings.Builder
	y := 50
	for _, part := range []struct{ file, title, unit string }{
		{"router", "Router: CPU time", "CPU µs"},
		{"tokenizer", "Tokenizer: throughput against fastokens", "MB/s"},
		{"index", "Index: throughput against Dynamo", "block-ops"},
	} {
		data, err := os.ReadFile(filepath.Join("bench", "out", part.file+".json"))
		if err != nil {
			return err
		}
		var result struct{ Rows []measure.Row }
		if err := json.Unmarshal(data, &result); err != nil {
			return fmt.Errorf("%s: %w", part.file, err)
		}
		y += 10
		fmt.Fprintf(&bars, `<text x="10" y="%d" font-weight="bold">%s</text>`+"\n", y, part.title)
		for _, row := range result.Rows {
			if row.Ratio == 0 || !strings.Contains(row.Unit, part.unit) {
				continue
			}
			y += rowHeight
			colour := "#2a7f62"
			if row.Ratio < 1 {
				colour = "#c2571a"
			}
			from, to := min(x(1), x(row.Ratio)), max(x(1), x(row.Ratio))
			fmt.Fprintf(&bars, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-10, y, html.EscapeString(strings.TrimSuffix(row.Name, ": throughput")))
			fmt.Fprintf(&bars, `<rect x="%.0f" y="%d" width="%.0f" height="13" fill="%s"/>`, from, y-11, to-from, colour)
			fmt.Fprintf(&bars, `<text x="%.0f" y="%d">%.1f×</text>`+"\n", to+6, y, row.Ratio)
		}
		y += rowHeight
	}
	for ratio := lowest; ratio <= highest; ratio *= 2 {
		fmt.Fprintf(&axis, `<path d="M%.0f 48V%d" stroke="#ddd"/><text x="%.0[1]f" y="42" text-anchor="middle">%[3]g×</text>`+"\n", x(ratio), y-10, ratio)
	}
	svg := fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 870 %d" font-family="sans-serif" font-size="12" fill="#111">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="10" y="20" font-size="14">How many times faster Stoker is than the peer.</text>
%s%s</svg>
`, y, &axis, &bars)
	return os.WriteFile(filepath.Join("bench", "out", "performance.svg"), []byte(svg), 0o644)
}

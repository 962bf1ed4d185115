package report

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Places are in percent of the plotting area, so that a plot fits any screen and its text keeps its size.
const (
	plotLeft, plotRight = 0.0, 100.0
	plotTop, plotBottom = 0.0, 100.0
)

type point struct{ x, y float64 }

// A plot is a line chart, laid out for the page's template.
type plot struct {
	Title, Caption, XLabel string
	XTicks, YTicks         []tick
	Lines                  []line
	// Rule is a vertical line and Level a horizontal one, if their labels are set.
	Rule, Level tick
	Rings       []dot
	// Wide gives it a row of its own.
	Wide bool
}

type tick struct {
	At    float64
	Label string
}

type line struct {
	Name  string
	Style string
	Path  string
	Dots  []dot
}

type dot struct {
	X, Y  float64
	Label string
}

// A series is the points of one run or policy, in order of x.
type series struct {
	name   string
	style  string
	points []point
	steps  bool // Its points are only corners.
}

// An axis maps values to the range 0 to 1.
type axis struct {
	low, high float64
	log       bool
	ticks     []float64
	format    func(float64) string
}

var shareAxis = axis{high: 1, ticks: []float64{0, 0.25, 0.5, 0.75, 1}, format: func(x float64) string { return short(100*x) + "%" }}

// linearAxis runs from 0 to a round number that is at least high.
func linearAxis(high float64, format func(float64) string) axis {
	if high <= 0 {
		high = 1
	}
	unit := math.Pow(10, math.Floor(math.Log10(high/6)))
	step := 10 * unit
	for _, multiple := range []float64{5, 2, 1} {
		if 6*multiple*unit >= high {
			step = multiple * unit
		}
	}
	a := axis{format: format}
	for i := 0.0; a.high < high; i++ {
		a.high = i * step
		a.ticks = append(a.ticks, a.high)
	}
	return a
}

// countAxis is a linearAxis whose ticks are whole.
func countAxis(high float64) axis { return linearAxis(max(high, 4), short) }

// doublingAxis is logarithmic, over whole powers of two, with at most seven ticks.
func doublingAxis(low, high float64) axis {
	first := math.Floor(math.Log2(low))
	step := math.Ceil((math.Ceil(math.Log2(high)) - first) / 6)
	a := axis{low: math.Exp2(first), high: math.Exp2(math.Ceil(math.Log2(high))), log: true, format: func(x float64) string {
		if x >= 1000 {
			return strconv.FormatFloat(x, 'f', 0, 64)
		}
		return short(x)
	}}
	for power := first; math.Exp2(power) <= a.high; power += step {
		a.ticks = append(a.ticks, math.Exp2(power))
	}
	return a
}

// millisAxis is logarithmic, over whole powers of ten.
func millisAxis(low, high float64) axis {
	first := math.Floor(math.Log10(max(min(low, high), 0.1)))
	last := max(math.Ceil(math.Log10(high)), first+1)
	a := axis{low: math.Pow(10, first), high: math.Pow(10, last), log: true, format: func(ms float64) string {
		if ms < 1000 {
			return short(ms) + " ms"
		}
		return short(ms/1000) + " s"
	}}
	for power := first; power <= last; power++ {
		a.ticks = append(a.ticks, math.Pow(10, power))
	}
	return a
}

func (a axis) place(value, from, to float64) float64 {
	value = min(max(value, a.low), a.high)
	at := (value - a.low) / (a.high - a.low)
	if a.log {
		at = math.Log(value/a.low) / math.Log(a.high/a.low)
	}
	return math.Round(100*(from+at*(to-from))) / 100
}

// short writes a number with three significant digits and no exponent.
func short(x float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'g', 3, 64), 64) // It reads what it wrote.
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// extent returns the least and the greatest of each coordinate.
func extent(all []series) (low, high point) {
	low = point{math.Inf(1), math.Inf(1)}
	for _, s := range all {
		for _, p := range s.points {
			low, high = point{min(low.x, p.x), min(low.y, p.y)}, point{max(high.x, p.x), max(high.y, p.y)}
		}
	}
	return low, high
}

// draw lays out the axes and the series. A search's get dots, as do a few series of few points.
func (p plot) draw(x, y axis, all []series) plot {
	for _, value := range x.ticks {
		p.XTicks = append(p.XTicks, tick{x.place(value, plotLeft, plotRight), x.format(value)})
	}
	for _, value := range y.ticks {
		p.YTicks = append(p.YTicks, tick{y.place(value, plotBottom, plotTop), y.format(value)})
	}
	for _, s := range all {
		l := line{Name: s.name, Style: s.style}
		var path strings.Builder
		for _, at := range s.points {
			d := dot{x.place(at.x, plotLeft, plotRight), y.place(at.y, plotBottom, plotTop), x.format(at.x) + ": " + y.format(at.y)}
			fmt.Fprintf(&path, "%v,%v ", d.X, d.Y)
			if len(s.points) <= 16 && len(all) <= 4 && !s.steps || len(s.points) == 1 || p.Level.Label != "" {
				l.Dots = append(l.Dots, d)
			}
		}
		l.Path = path.String()
		p.Lines = append(p.Lines, l)
	}
	return p
}

package engine

import (
	"bytes"
	"iter"
	"math"
	"strconv"
	"time"
)

// A sample is one line of a Prometheus text page. It refers to the page.
type sample struct {
	labels []byte // What follows the opening brace.
	value  float64
}

// samples yields the finite samples of one metric. It searches for the name
// and parses only those lines, since an engine's page is mostly histograms and
// every worker's is read each second.
func samples(page []byte, name string) iter.Seq[sample] {
	return func(yield func(sample) bool) {
		for at := 0; name != ""; {
			i := bytes.Index(page[at:], []byte(name))
			if i < 0 {
				return
			}
			start := at + i
			line, _, _ := bytes.Cut(page[start+len(name):], []byte("\n"))
			at = start + len(name) + len(line)
			if start > 0 && page[start-1] != '\n' {
				continue
			}
			if s, ok := parseSample(line); ok && !yield(s) {
				return
			}
		}
	}
}

// parseSample reads what follows a metric's name on its line.
func parseSample(line []byte) (s sample, ok bool) {
	switch end := bytes.LastIndexByte(line, '}'); {
	case end > 0 && line[0] == '{':
		s.labels, line = line[1:end], line[end+1:]
	case len(line) == 0 || line[0] != ' ':
		return s, false // The line is of a metric with a longer name.
	}
	number, _, _ := bytes.Cut(bytes.TrimSpace(line), []byte(" "))
	value, err := strconv.ParseFloat(string(number), 64)
	s.value = value
	return s, err == nil && !math.IsNaN(value) && !math.IsInf(value, 0)
}

// label returns a label's value, with its escapes left in, or nil.
func (s sample) label(name string) []byte {
	for rest := s.labels; ; {
		key, value, ok := bytes.Cut(rest, []byte(`="`))
		end := 0
		for ; end < len(value) && value[end] != '"'; end++ {
			if value[end] == '\\' {
				end++
			}
		}
		if !ok || end >= len(value) {
			return nil
		}
		if string(bytes.Trim(key, ", ")) == name {
			return value[:end]
		}
		rest = value[end+1:]
	}
}

// count returns a label's value as a count, or 0 if it is not one.
func (s sample) count(name string) int {
	label := s.label(name)
	if len(label) == 0 {
		return 0
	}
	n, _ := strconv.ParseFloat(string(label), 64)
	return plausible(n)
}

const startMetric = "process_start_time_seconds"

// startTime returns when the process behind a page started, or the zero time.
func startTime(page []byte) time.Time {
	for s := range samples(page, startMetric) {
		return unixTime(s.value)
	}
	return time.Time{}
}

func unixTime(seconds float64) time.Time {
	if !(seconds > 0 && seconds < 1e11) {
		return time.Time{}
	}
	return time.UnixMilli(int64(seconds * 1000))
}

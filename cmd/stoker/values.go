package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

// words splits each value at spaces that do not follow a comma. A blank value
// stays, so that an unset shell variable is an error and not an absent flag.
func words(values []string) (all []string) {
	for _, value := range values {
		start := len(all)
		for _, field := range strings.Fields(value) {
			if last := len(all) - 1; last >= start && strings.HasSuffix(all[last], ",") {
				all[last] += field
			} else {
				all = append(all, field)
			}
		}
		if len(all) == start {
			all = append(all, "")
		}
	}
	return all
}

// pairs splits the values that are lists of MODEL=NAME, and leaves alone a path with a space in it.
func pairs(values []string) (all []string) {
	for _, value := range values {
		fields := strings.Fields(value)
		if len(fields) == 0 || slices.ContainsFunc(fields, func(f string) bool { return !strings.Contains(f, "=") }) {
			fields = []string{value}
		}
		all = append(all, fields...)
	}
	return all
}

// A byteSize is a flag such as 8GiB or 8G.
type byteSize int64

func (s *byteSize) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(string(text))
	if err != nil || n == 0 || n > math.MaxInt64/2 {
		return fmt.Errorf("%q is not a size such as 64MiB", text)
	}
	*s = byteSize(n)
	return nil
}

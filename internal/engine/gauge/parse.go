package gauge

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

const (
	// maxStoreJSON bounds the JSON of a Store. One at all of the other bounds fits.
	maxStoreJSON = 128 << 10
	// maxPrefetchJSON does so for a Prefetch.
	maxPrefetchJSON = 4 << 10
	// maxName bounds the bytes of an ID, a peer and a namespace, maxTrait those of either half of a trait, and maxProblem those of a problem.
	maxName, maxTrait, maxProblem = 256, 128, 400
	// A speed outside these counts as unknown, so that its inverse is a number too.
	minSpeed, maxSpeed = 1e-3, 1e15
	// maxSeconds bounds a latency, and the times of a Prefetch.
	maxSeconds = 3600
)

// ParseStore reads a store's report. It mends what is out of bounds, since the rest is still of use.
func ParseStore(data []byte) (Store, error) {
	var s Store
	if err := parse(data, maxStoreJSON, &s); err != nil {
		return Store{}, fmt.Errorf("a store's report: %w", err)
	}
	s.Host, s.Disk, s.ID, s.Namespace = speed(s.Host), speed(s.Disk), line(s.ID, maxName), line(s.Namespace, maxName)
	s.Link = s.Link.bounded()
	traits, links := s.Traits, s.Links
	s.Traits, s.Links = nil, nil
	for _, t := range traits[:min(len(traits), MaxTraits)] {
		s.Traits = append(s.Traits, Trait{line(t.Name, maxTrait), line(t.Value, maxTrait)})
	}
	for _, l := range links[:min(len(links), MaxLinks)] {
		s.Links = append(s.Links, l.bounded())
	}
	return s, nil
}

// ParsePrefetch reads a hint.
func ParsePrefetch(data []byte) (Prefetch, error) {
	var p Prefetch
	err := parse(data, maxPrefetchJSON, &p)
	if err == nil && (len(p.From) > maxName || p.Wait < 0 || p.Worth < 0) {
		err = errors.New("its source is too long, or a time is negative")
	}
	if err != nil {
		return Prefetch{}, fmt.Errorf("a hint to prefetch: %w", err)
	}
	p.From, p.Wait, p.Worth = line(p.From, maxName), min(p.Wait, maxSeconds), min(p.Worth, maxSeconds)
	return p, nil
}

func parse(data []byte, limit int, into any) error {
	if len(data) > limit {
		return fmt.Errorf("it has %d bytes, and the limit is %d", len(data), limit)
	}
	if err := json.Unmarshal(data, into, jsontext.AllowInvalidUTF8(true)); err != nil {
		return fmt.Errorf("%.200s", err.Error()) // It may quote the data.
	}
	return nil
}

func (l Link) bounded() Link {
	l.Peer, l.Problem = line(l.Peer, maxName), line(l.Problem, maxProblem)
	l.Speed, l.Latency = speed(l.Speed), min(max(l.Latency, 0), maxSeconds)
	return l
}

func speed(s float64) float64 {
	if s < minSpeed || s > maxSpeed {
		return 0
	}
	return s
}

// line cuts a text to so many bytes, and puts spaces for its control characters.
func line(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, strings.ToValidUTF8(text[:min(len(text), limit)], ""))
}

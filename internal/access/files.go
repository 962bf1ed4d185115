// Package access decides who may reach Stoker: API keys and their rate limits,
// admin tokens, TLS, and the limits of a listening port.
//
// No error or log line of this package quotes a secret, nor any part of a text
// that may hold one.
package access

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

const (
	reloadInterval = time.Second
	// maxFileBytes has room for maxKeys keys with their options.
	maxFileBytes = 16 << 20
)

// Files keeps keys, tokens, certificates and rules in step with the files that hold
// them, and is the prometheus.Collector of how that goes. The zero value is ready.
type Files struct {
	mu      sync.Mutex
	sources []*source
}

// A source is one or two files that are taken up together.
type source struct {
	flag  string
	paths []string
	// take adopts the texts, or changes nothing and returns an error.
	take   func(texts []string) error
	change textfile.Change[reading]
	// problem says why the files as they are now cannot be used.
	problem error
}

type reading struct {
	texts   [2]string
	problem string
}

func (s *source) read() (now reading, err error) {
	for i, path := range s.paths {
		now.texts[i], err = textfile.ReadRegular(path, maxFileBytes)
		if err != nil {
			return reading{problem: err.Error()}, err
		}
	}
	return now, nil
}

// follow passes the files' texts to take, now and whenever Run finds them changed.
func (f *Files) follow(flag string, take func(texts []string) error, paths ...string) error {
	if slices.Contains(paths, "") {
		return fmt.Errorf("%s: the path is empty", flag)
	}
	s := &source{flag: flag, paths: paths, take: take}
	now, err := s.read()
	if err == nil {
		err = take(now.texts[:len(paths)])
	}
	if err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	s.change = textfile.Since(now)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sources = append(f.sources, s)
	return nil
}

// Run reads the files every second until ctx ends. It returns at once if there are none.
func (f *Files) Run(ctx context.Context, log *slog.Logger) {
	if len(f.all()) == 0 {
		return
	}
	ticker := time.NewTicker(reloadInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			f.refresh(log)
		}
	}
}

func (f *Files) all() []*source {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.sources)
}

// refresh takes up and reports each change that has settled.
func (f *Files) refresh(log *slog.Logger) {
	for _, s := range f.all() {
		now, err := s.read()
		if !s.change.Settled(now) {
			continue
		}
		if err == nil {
			err = s.take(now.texts[:len(s.paths)])
		}
		f.mu.Lock()
		s.problem = err
		f.mu.Unlock()
		if err != nil {
			log.Warn("cannot use a changed file, so its last good content stays", "flag", s.flag, "error", err)
		} else {
			log.Info("reloaded a file", "flag", s.flag, "file", s.paths[0])
		}
	}
}

// Problem returns why a flag's file cannot be used as it is now, or nil.
func (f *Files) Problem(flag string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, s := range f.sources {
		if s.flag == flag {
			return s.problem
		}
	}
	return nil
}

var staleDesc = prometheus.NewDesc("stoker_access_file_stale",
	"1 while the file of keys, tokens, certificates or rules that a flag names cannot be used, and its last good content stays.", []string{"flag"}, nil)

// Describe is part of prometheus.Collector.
func (f *Files) Describe(out chan<- *prometheus.Desc) { out <- staleDesc }

// Collect is part of prometheus.Collector.
func (f *Files) Collect(out chan<- prometheus.Metric) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, s := range f.sources {
		value := 0.0
		if s.problem != nil {
			value = 1
		}
		out <- prometheus.MustNewConstMetric(staleDesc, prometheus.GaugeValue, value, s.flag)
	}
}

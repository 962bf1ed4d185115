package discovery

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Config names the workers that are written down.
type Config struct {
	// File is the path of a list of entries, or empty.
	File string
	// Entries are listed whatever the file says.
	Entries []Entry
	// FileInterval is the time between readings of the file: half a second by
	// default. DNSInterval is the time between lookups of a name: 5 s by default.
	FileInterval, DNSInterval time.Duration
	// Resolver is the system's by default.
	Resolver *net.Resolver
}

// Enabled reports whether there is anything to watch.
func (c Config) Enabled() bool { return c.File != "" || len(c.Entries) > 0 }

// written is the Source of a Config. The file and DNS are one source, since a line of the file may hold a name.
type written struct {
	config   Config
	log      *slog.Logger
	tasks    sync.WaitGroup
	resolved chan struct{} // A name has new addresses.
	// readings and lookups count those of the file and of names that have ended.
	readings, lookups atomic.Int64

	// Only Run uses the rest.
	file    *listFile
	badFile bool
	names   map[string]*name
}

// Open returns the source of a Config's workers. A file that cannot be read is an
// error, but a name that does not resolve yet is not.
func Open(config Config, log *slog.Logger) (Source, error) {
	config.FileInterval = cmp.Or(config.FileInterval, 500*time.Millisecond)
	config.DNSInterval = cmp.Or(config.DNSInterval, 5*time.Second)
	// Without StrictErrors, a timeout could pass for a name that does not exist.
	config.Resolver = cmp.Or(config.Resolver, &net.Resolver{StrictErrors: true})
	s := &written{config: config, log: log, resolved: make(chan struct{}, 1)}
	if config.File != "" {
		var err error
		s.file, err = openList(config.File)
		if err != nil {
			return nil, fmt.Errorf("--workers-file: %w", err)
		}
		s.logFile()
	}
	return s, nil
}

func (s *written) Run(ctx context.Context, send func(List)) {
	defer s.tasks.Wait()
	ticker := time.NewTicker(s.config.FileInterval)
	defer ticker.Stop()
	for {
		send(s.list(ctx))
		select {
		case <-ctx.Done():
			return
		case <-s.resolved:
		case <-ticker.C:
			s.refreshFile()
		}
	}
}

func (s *written) refreshFile() {
	if s.file == nil {
		return
	}
	defer s.readings.Add(1)
	if changed, err := s.file.refresh(); err != nil {
		s.badFile = true
		s.log.Warn("cannot read the file of workers, so its last good list stays", "error", err)
	} else if changed {
		s.badFile = false
		s.logFile()
	}
}

func (s *written) logFile() {
	s.log.Info("read the file of workers", "file", s.file.path, "entries", len(s.file.entries))
}

// list follows the names that have appeared among the entries, and drops those that have gone.
func (s *written) list(ctx context.Context) (list List) {
	entries := s.config.Entries
	if s.file != nil {
		entries = slices.Concat(entries, s.file.entries)
	}
	names := map[string]*name{}
	var resolved []Worker
	for _, e := range entries {
		if e.Name == "" {
			list.Workers = append(list.Workers, Worker{Spec: e.Spec})
			continue
		}
		n := cmp.Or(names[e.Name], s.names[e.Name])
		if n == nil {
			n = s.follow(ctx, e.Name)
		}
		names[e.Name] = n
		list.Incomplete = list.Incomplete || !n.asked.Load()
		addresses := *n.addresses.Load()
		if len(addresses) == 0 && n.listed.After(list.AwaitedSince) { // A headless Service lists only pods that are ready.
			list.Awaited, list.AwaitedSince = "a worker whose DNS name has no address", n.listed
		}
		for _, address := range addresses {
			resolved = append(resolved, Worker{Spec: e.at(address)})
		}
	}
	if s.badFile {
		list.Failing++
	}
	for host, n := range s.names {
		if names[host] == nil {
			n.stop()
		} else if n.failing.Load() {
			list.Failing++
		}
	}
	s.names = names
	list.Workers = append(list.Workers, resolved...) // A worker's own line comes first, and so wins.
	return list
}

// Package discovery keeps a fleet in step with a file of workers, and with DNS
// names that resolve to many. When a source fails, its last good list stands.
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

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
)

// Config names the sources of workers.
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

// A Watcher adds the workers that its sources list, and drains them when they
// are no longer listed. It leaves the fleet's other workers alone.
type Watcher struct {
	config   Config
	fleet    *fleet.Fleet
	log      *slog.Logger
	stop     context.CancelFunc
	tasks    sync.WaitGroup
	resolved chan struct{} // A name has new addresses.
	failing  atomic.Int64  // Sources whose last good list stands in for them.
	// empty is when the latest was listed of the names that have never had an address, in Unix nanoseconds, or 0.
	empty atomic.Int64
	// readings and lookups count those of the file and of names that have ended.
	readings, lookups atomic.Int64

	// Only one goroutine at a time uses the rest.
	file    *listFile
	badFile bool
	names   map[string]*name
	// unresolved says that a name is being looked up for the first time.
	unresolved bool
	members    map[string]*member // By id.
}

// Start adds the file's workers and watches until Close. A file that cannot be
// read is an error, but a name that does not resolve yet is not.
func Start(config Config, workers *fleet.Fleet, log *slog.Logger) (*Watcher, error) {
	config.FileInterval = cmp.Or(config.FileInterval, 500*time.Millisecond)
	config.DNSInterval = cmp.Or(config.DNSInterval, 5*time.Second)
	// Without StrictErrors, a timeout could pass for a name that does not exist.
	config.Resolver = cmp.Or(config.Resolver, &net.Resolver{StrictErrors: true})
	w := &Watcher{
		config: config, fleet: workers, log: log,
		resolved: make(chan struct{}, 1), names: map[string]*name{}, members: map[string]*member{},
	}
	if config.File != "" {
		var err error
		w.file, err = openList(config.File)
		if err != nil {
			return nil, fmt.Errorf("--workers-file: %w", err)
		}
		w.logFile()
	}
	ctx, stop := context.WithCancel(context.Background())
	w.stop = stop
	w.update(ctx)
	workers.AddSource(fleet.Source{Awaits: w.awaits})
	w.tasks.Go(func() { w.run(ctx) })
	return w, nil
}

// Close stops watching, and leaves the fleet as it is.
func (w *Watcher) Close() {
	w.stop()
	w.tasks.Wait()
}

// Metrics returns the watcher's metrics.
func (w *Watcher) Metrics() prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "stoker_discovery_failing_sources", Help: "Sources of workers, such as files and DNS names, that cannot be read now, so that their last good list is in use.",
	}, func() float64 { return float64(w.failing.Load()) })
}

func (w *Watcher) run(ctx context.Context) {
	ticker := time.NewTicker(w.config.FileInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.resolved:
		case <-ticker.C:
			w.refreshFile()
		}
		w.update(ctx)
	}
}

// update brings the fleet in step with the sources.
func (w *Watcher) update(ctx context.Context) {
	specs, empty := w.listed(ctx)
	w.reconcile(specs)
	w.empty.Store(empty) // Only now that a name's first workers are in the fleet.
}

// awaits counts a name with no address yet as a worker that is starting: Kubernetes lists only pods that are ready.
func (w *Watcher) awaits(after time.Time) string {
	if w.empty.Load() > after.UnixNano() {
		return "a worker whose DNS name has no address"
	}
	return ""
}

func (w *Watcher) refreshFile() {
	if w.file == nil {
		return
	}
	defer w.readings.Add(1)
	if changed, err := w.file.refresh(); err != nil {
		w.badFile = true
		w.log.Warn("cannot read the file of workers, so its last good list stays", "error", err)
	} else if changed {
		w.badFile = false
		w.logFile()
	}
}

func (w *Watcher) logFile() {
	w.log.Info("read the file of workers", "file", w.file.path, "entries", len(w.file.entries))
}

// listed returns the workers that the sources list now, and the next value of w.empty. It
// follows the names that have appeared among the entries, and drops those that have gone.
func (w *Watcher) listed(ctx context.Context) (specs []engine.Spec, empty int64) {
	entries := w.config.Entries
	if w.file != nil {
		entries = slices.Concat(entries, w.file.entries)
	}
	names := map[string]*name{}
	var resolved []engine.Spec
	w.unresolved = false
	for _, e := range entries {
		if e.Name == "" {
			specs = append(specs, e.Spec)
			continue
		}
		if names[e.Name] = cmp.Or(names[e.Name], w.names[e.Name]); names[e.Name] == nil {
			names[e.Name] = w.follow(ctx, e.Name)
		}
		w.unresolved = w.unresolved || !names[e.Name].asked.Load()
		addresses := *names[e.Name].addresses.Load()
		if len(addresses) == 0 {
			empty = max(empty, names[e.Name].listed.UnixNano())
		}
		for _, address := range addresses {
			resolved = append(resolved, e.at(address))
		}
	}
	var failing int64
	if w.badFile {
		failing++
	}
	for host, n := range w.names {
		if names[host] == nil {
			n.stop()
		} else if n.failing.Load() {
			failing++
		}
	}
	w.names = names
	w.failing.Store(failing)
	return append(specs, resolved...), empty // A worker's own line comes first, and so wins.
}

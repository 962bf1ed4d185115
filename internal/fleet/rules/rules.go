// Package rules reads the operator's file of objectives, classes and aliases, and
// finds the model that a request for an alias goes to.
package rules

import (
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/route"
)

const flag = "--rules"

// MaxPriority bounds a priority, in both directions.
const MaxPriority = 100

// rules are the content of a file. They do not change once they are in use.
type rules struct {
	terms      route.Rules
	priorities map[string]int // By class.
	aliases    map[string]*Alias
}

// A Book holds the rules that are in force, which at first are none. It is safe for concurrent use.
type Book struct {
	router  *route.Router
	catalog *catalog.Catalog
	files   *access.Files // Nil without a file.
	current atomic.Pointer[rules]
	forks   forks
}

// NewBook returns the book of a fleet.
func NewBook(router *route.Router, models *catalog.Catalog) *Book {
	b := &Book{router: router, catalog: models}
	b.current.Store(&rules{})
	return b
}

// Follow takes the rules of a file, and keeps in step with it. Call it at most once, before the book is used.
func (b *Book) Follow(files *access.Files, path string) error {
	err := files.Whole(flag, path, "to have no rules", func(text string) error {
		next, err := parse(path, text)
		if err != nil {
			return err
		}
		if b.files != nil { // It is not the first reading.
			for name, alias := range next.aliases {
				alias.succeed(time.Now(), b.Alias(name))
			}
		}
		b.router.SetRules(next.terms)
		b.current.Store(next)
		return nil
	})
	b.files = files
	return err
}

// Priority returns that of a class, and reports whether there is such a class.
func (b *Book) Priority(class string) (int, bool) {
	priority, ok := b.current.Load().priorities[class]
	return priority, ok
}

// Waits reports whether a class's requests wait however long it takes.
func (b *Book) Waits(class string) bool { return b.current.Load().terms.Classes[class].Waits() }

// Alias returns nil if the name is not an alias.
func (b *Book) Alias(name string) *Alias { return b.current.Load().aliases[name] }

// HasAliases reports whether there is any.
func (b *Book) HasAliases() bool { return len(b.current.Load().aliases) > 0 }

func sorted[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

package jinja

import (
	"math"
	"strconv"
	"strings"
	"unsafe"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// A Value is what Python would hold: nil for None, a bool, an int, a float64,
// a *Text, a *List or a *Dict, or one of this package's own types.
type Value = any

type (
	undefined struct{}
	// A hugeInt is the digits of an integer past 64 bits, or of a tiny float of Rust's. It can only be printed.
	hugeInt string
	// A namespace is the one value that a template can change.
	namespace struct{ Dict }
)

func is[T any](v Value) bool {
	_, ok := v.(T)
	return ok
}

// smallInts spares the counters of a long conversation an allocation each.
var smallInts = func() (ints [4096]Value) {
	for i := range ints {
		ints[i] = i
	}
	return ints
}()

func intValue(n int) Value {
	if uint(n) < uint(len(smallInts)) {
		return smallInts[n]
	}
	return n
}

// A List is a Python list, tuple or generator.
type List struct {
	Items []Value
	kind  listKind
}

type listKind uint8

const (
	plainList listKind = iota
	tupleList
	generatorList // true even when empty, and of unknown length
)

// An Entry is a key and its value. Only a template makes keys that are not strings (see keys.go).
type Entry struct {
	Key   string
	Value Value
}

// A Dict keeps its keys in the order in which they were first set. The zero
// Dict is empty.
type Dict struct {
	entries []Entry
	index   map[string]int   // only when there are too many entries to scan
	keys    map[string]Value // those that are not plain strings, by Entry.Key
}

// Entries returns the entries in order. The caller must not change their keys.
func (d *Dict) Entries() []Entry { return d.entries }

func (d *Dict) find(key string) int {
	if d.index != nil {
		return d.index[key] - 1
	}
	for i := range d.entries {
		if d.entries[i].Key == key {
			return i
		}
	}
	return -1
}

// Get returns the value of a key.
func (d *Dict) Get(key string) (Value, bool) {
	if i := d.find(key); i >= 0 {
		return d.entries[i].Value, true
	}
	return nil, false
}

// Set adds a key or replaces its value.
func (d *Dict) Set(key string, value Value) {
	const mostScanned = 24
	if i := d.find(key); i >= 0 {
		d.entries[i].Value = value
		return
	}
	d.entries = append(d.entries, Entry{key, value})
	if d.index != nil {
		d.index[key] = len(d.entries)
	} else if len(d.entries) > mostScanned {
		d.index = map[string]int{}
		for i, entry := range d.entries {
			d.index[entry.Key] = i + 1
		}
	}
}

// Truth reports whether Python takes v for true.
func Truth(v Value) bool {
	if b, ok := v.(bool); ok {
		return b
	}
	return truth(v)
}

func truth(v Value) bool {
	switch v := v.(type) {
	case nil, undefined:
		return false
	case *Text:
		return v.Size() > 0
	case *List:
		return len(v.Items) > 0 || v.kind == generatorList
	case *Dict:
		return len(v.entries) > 0
	case int:
		return v != 0
	case float64:
		return v != 0
	}
	return true
}

func typeName(v Value) string {
	switch v.(type) {
	case nil:
		return "none"
	case undefined:
		return "something undefined"
	case bool:
		return "a boolean"
	case int, float64:
		return "a number"
	case hugeInt:
		return "a huge integer"
	case *Text:
		return "a string"
	case *List:
		return "a list"
	case *Dict:
		return "a dict"
	}
	return "an object"
}

// iterate returns what a loop over v sees. The caller must not change it.
func (m *machine) iterate(v Value) (items []Value) {
	switch v := v.(type) {
	case *List:
		return v.Items
	case *Dict:
		m.spend(len(v.entries))
		for _, entry := range v.entries {
			items = append(items, m.key(v, entry))
		}
	case *Text:
		m.spend(v.Size())
		for char := range strings.SplitSeq(v.String(), "") {
			items = append(items, m.Text(char))
		}
	case undefined:
	default:
		failf("cannot loop over %s", typeName(v))
	}
	return items
}

// An Arena makes values in bulk. The zero Arena is ready for use, by one
// goroutine at a time.
type Arena struct {
	// RustNumbers makes FromJSON give numbers that print as Rust's serde_json prints them. Reset clears it.
	RustNumbers bool

	texts   slab[Text]
	lists   slab[List]
	dicts   slab[Dict]
	values  slab[Value]
	entries slab[Entry]
	bytes   []byte // behind strings; only ever appended to
	read    int    // values that FromJSON has made
	sawHuge bool
}

// SawHugeInt reports whether FromJSON has made an integer of more than 63 bits since the last Reset.
func (a *Arena) SawHugeInt() bool { return a.sawHuge }

// maxJSONValues bounds what an Arena makes of JSON at about 100 MiB.
const maxJSONValues = 1 << 20

// Overflowed reports whether FromJSON has left values out since the last
// Reset, because there were more than a million.
func (a *Arena) Overflowed() bool { return a.read > maxJSONValues }

// Reset ends the life of every value that a has made, and keeps a bounded part
// of their memory for the next ones.
func (a *Arena) Reset() {
	a.RustNumbers, a.sawHuge = false, false
	a.texts.reset()
	a.lists.reset()
	a.dicts.reset()
	a.values.reset()
	a.entries.reset()
	a.bytes, a.read = a.bytes[:0], 0
	if cap(a.bytes) > 1<<20 {
		a.bytes = nil
	}
}

// Decode is v.Text, but the result lives only until Reset.
func (a *Arena) Decode(v jsonscan.Value) string {
	data, _ := v.Encoded()
	return a.keep(jsonscan.AppendDecoded(a.bytes, data))
}

// keep takes a.bytes with more appended, and returns what was appended.
func (a *Arena) keep(longer []byte) string {
	added := longer[len(a.bytes):]
	a.bytes = longer
	return unsafe.String(unsafe.SliceData(added), len(added))
}

// A slab hands out parts of an array, and starts a larger one when it is full.
type slab[T any] []T

func (s *slab[T]) take(n int) []T {
	const smallest, largest = 16, 4096
	if n > largest {
		return make([]T, n)
	}
	if cap(*s)-len(*s) < n {
		*s = make([]T, 0, max(n, smallest, min(2*cap(*s), largest)))
	}
	end := len(*s) + n
	*s = (*s)[:end]
	return (*s)[end-n : end : end]
}

func (s *slab[T]) reset() {
	clear(*s)
	*s = (*s)[:0]
}

// List returns an empty list with room for n items.
func (a *Arena) List(n int) *List { return a.list(a.values.take(n)[:0], plainList) }

func (a *Arena) list(items []Value, kind listKind) *List {
	l := &a.lists.take(1)[0]
	l.Items, l.kind = items, kind
	return l
}

// Dict returns an empty dict with room for n entries.
func (a *Arena) Dict(n int) *Dict {
	d := &a.dicts.take(1)[0]
	d.entries = a.entries.take(n)[:0]
	return d
}

// FromJSON returns what Python's json.loads makes of v, and nil if v is
// missing. The result refers to the parsed text.
func (a *Arena) FromJSON(v jsonscan.Value) Value {
	a.read++
	if a.Overflowed() {
		return nil
	}
	switch v.Kind() {
	case jsonscan.Bool:
		return v.True()
	case jsonscan.Number:
		if a.RustNumbers {
			return parseRustNumber(v.Raw())
		}
		n := parseNumber(v.Raw())
		a.sawHuge = a.sawHuge || is[hugeInt](n)
		return n
	case jsonscan.String:
		return a.JSONText(v)
	case jsonscan.Array:
		l := a.List(4)
		for element := range v.Elements() {
			l.Items = append(l.Items, a.FromJSON(element))
			if a.Overflowed() {
				break
			}
		}
		return l
	case jsonscan.Object:
		d := a.Dict(4)
		for key, member := range v.Members() {
			if d.Set(key, a.FromJSON(member)); a.Overflowed() {
				break
			}
		}
		return d
	}
	return nil
}

// parseRustNumber takes -0, and an integer of more than 64 bits, for a float. A
// tiny float keeps only its spelling: 0.00001 and 1e-7, for Python's 1e-05 and 1e-07.
func parseRustNumber(digits string) Value {
	_, signed := strconv.ParseInt(digits, 10, 64)
	if _, unsigned := strconv.ParseUint(digits, 10, 64); digits != "-0" && (signed == nil || unsigned == nil) {
		return parseNumber(digits)
	}
	f, _ := strconv.ParseFloat(digits, 64) // Rust refuses one that is out of range.
	switch size := math.Abs(f); {
	case size == 0 || size >= 1e-4:
		return f
	case size >= 1e-5:
		return hugeInt(strconv.FormatFloat(f, 'f', -1, 64))
	}
	return hugeInt(strings.Replace(strconv.FormatFloat(f, 'e', -1, 64), "e-0", "e-", 1))
}

func parseNumber(digits string) Value {
	if strings.ContainsAny(digits, ".eEIN") { // The last two are for Infinity and NaN.
		f, _ := strconv.ParseFloat(digits, 64) // Out of range it is infinite, as in Python.
		return f
	}
	if n, err := strconv.Atoi(digits); err == nil {
		return n
	}
	return hugeInt(digits)
}

package jinja

import (
	"math"
	"slices"
	"strconv"
)

// Nearly every key is a plain string, and is its own Entry.Key. Any other is
// filed under a string that equal keys share, and Dict.keys leads back to it.

// notText starts the Entry.Key of a key that is no string. No UTF-8 has this byte.
const notText = "\xff"

// entryKey returns the string under which a dict files key, or false if Python cannot hash it.
func (m *machine) entryKey(key Value, depth int) (string, bool) {
	switch key := key.(type) {
	case *Text:
		return m.string(key), true
	case bool:
		return m.entryKey(toInt(key), depth)
	case float64:
		if key == math.Trunc(key) && !math.IsInf(key, 0) {
			return m.entryKey(parseNumber(strconv.FormatFloat(key, 'f', 0, 64)), depth)
		}
	case *Dict:
		return "", false
	case *List:
		if key.kind != tupleList {
			return "", false
		}
		joined := []byte(notText + "(")
		for _, item := range key.Items {
			m.descend(depth)
			part, ok := m.entryKey(item, depth+1)
			if !ok {
				return "", false
			}
			m.reserve(len(part))
			joined = append(append(strconv.AppendInt(joined, int64(len(part)), 10), ':'), part...)
		}
		return string(joined), true
	}
	return string(m.appendRepr([]byte(notText), key, depth)), true
}

func (m *machine) mustEntryKey(key Value) string {
	name, ok := m.entryKey(key, 0)
	if !ok {
		failf("%s cannot be a key", typeName(key))
	}
	return name
}

// setKey is Dict.Set for any key. Of equal keys such as 1 and true, the first stays.
func (m *machine) setKey(d *Dict, key, value Value) {
	name := m.mustEntryKey(key)
	if text, ok := key.(*Text); (!ok || text.markup) && d.find(name) < 0 {
		if d.keys == nil {
			d.keys = map[string]Value{}
		}
		d.keys[name] = key
	}
	d.Set(name, value)
}

// key returns an entry's key as the template gave it.
func (m *machine) key(d *Dict, entry Entry) Value {
	if key, ok := d.keys[entry.Key]; ok {
		return key
	}
	return m.Text(entry.Key)
}

func (m *machine) sortedEntries(d *Dict) []Entry {
	return slices.SortedFunc(slices.Values(d.entries), func(a, b Entry) int { return m.compare(m.key(d, a), m.key(d, b), 0) })
}

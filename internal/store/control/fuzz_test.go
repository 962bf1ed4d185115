package control

import (
	"bytes"
	"slices"
	"testing"
)

// FuzzHashes checks that only a blank body or an object with no members stands
// for a whole pool, and that a list survives being sent on to an engine.
func FuzzHashes(f *testing.F) {
	for _, body := range []string{`{"sequence_hashes":[1,"18446744073709551615"]}`, `{"sequence_hashes":[]}`, `{"sequence_hashes":null}`, `{"sequence_hashes":[null]}`, "null", " {}\n"} {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		hashes, err := parseHashes(body)
		if err != nil {
			return
		}
		if bare := string(bytes.Join(bytes.Fields(body), nil)); hashes == nil && bare != "" && bare != "{}" {
			t.Fatalf("%q would empty a pool", body)
		}
		_, _, sent := Request{Operation: OpReset, SequenceHashes: hashes}.HTTP()
		if again, err := parseHashes(sent); err != nil || !slices.Equal(again, hashes) || (again == nil) != (hashes == nil) {
			t.Fatalf("%v became %v, %v", hashes, again, err)
		}
	})
}

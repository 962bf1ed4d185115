package textfile

import "testing"

func TestAChangePassesOnceAndOnlyWhenSteady(t *testing.T) {
	const readings, want = "aa-abbbccaa", "     b  c a"
	change, got := Since('a'), ""
	for _, reading := range readings {
		if !change.Settled(reading) {
			reading = ' '
		}
		got += string(reading)
	}
	if got != want {
		t.Errorf("of %q, passed %q, want %q", readings, got, want)
	}
}

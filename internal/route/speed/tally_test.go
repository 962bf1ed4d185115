package speed

import "testing"

func TestATallyKeepsTheMeanThroughALateSlowSpell(t *testing.T) {
	m, pace, u := NewModel(), NewPace(), Usage{PerRequest: 1, PerToken: 200}
	var tally Tally
	for i := range 100 {
		seconds := 1.0
		if i >= 94 {
			seconds = 4
		}
		m.Learn(u, seconds, &pace)
		tally.Add(&m, u, seconds, &pace)
	}
	if latest, mean := m.Time(u)*pace.Factor, m.Time(u)*tally.Pace(&m); latest < 3 || mean < 1.15 || mean > 1.21 {
		t.Errorf("the model says %v s and the tally %v s, want about 4 and 1.18", latest, mean)
	}
}

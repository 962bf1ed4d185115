package main_test

import (
	"regexp"
	"slices"
	"strings"
)

// A metric is a family of series that a process exports.
type metric struct {
	name, kind, help string
	labels           []string
}

var (
	familyText = regexp.MustCompile(`(?m)^# HELP (stoker_\w+) (.*)\n# TYPE \w+ (\w+)\n((?:\w.*\n)*)`)
	labelText  = regexp.MustCompile(`(\w+)="(?:[^"\\]|\\.)*"`)
)

// metrics scrapes a process, and returns Stoker's own metrics in order of name.
func (d *deployment) metrics(p *process) (metrics []metric) {
	for _, family := range familyText.FindAllStringSubmatch(d.get(p, "/metrics"), -1) {
		m := metric{name: family[1], help: strings.NewReplacer(`\\`, `\`, `\n`, " ").Replace(family[2]), kind: family[3]}
		for _, label := range labelText.FindAllStringSubmatch(family[4], -1) {
			if label[1] != "le" && !slices.Contains(m.labels, label[1]) {
				m.labels = append(m.labels, label[1])
			}
		}
		slices.Sort(m.labels)
		metrics = append(metrics, m)
	}
	return metrics
}

func findMetrics(s *survey) {
	for name, p := range s.processes() {
		for _, m := range s.metrics(p) {
			s.add("%s %s %s", name, m.name, m.kind)
			for _, label := range m.labels {
				s.add("%s %s{%s}", name, m.name, label)
			}
		}
	}
}

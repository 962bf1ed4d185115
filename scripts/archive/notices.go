package main

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var noticeName = regexp.MustCompile(`(?i)^(licen[cs]e|copying|notice|patents)([.-](txt|md|mit|apache|bsd))*$`)

// notices returns the licence files of Go and of every other module that is
// linked for the target. A module that has none is an error.
func (t target) notices() ([]byte, error) {
	goRoot, err := t.goCommand("env", "GOROOT") // A package's own Root is elsewhere for what Go vendors.
	if err != nil {
		return nil, err
	}
	list, err := t.goCommand("list", "-deps", "-f",
		"{{if .Standard}}Go\t\t{{.Dir}}{{else if not .Module.Main}}{{.Module.Path}} {{.Module.Version}}\t{{.Module.Dir}}\t{{.Dir}}{{end}}", command)
	if err != nil {
		return nil, err
	}
	paths := map[string]string{} // By heading.
	for line := range strings.Lines(string(list)) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		module, root, dir := fields[0], cmp.Or(fields[1], strings.TrimSpace(string(goRoot))), fields[2]
		names, err := noticesAbove(root, dir)
		if err != nil {
			return nil, err
		}
		if len(names) == 0 {
			return nil, fmt.Errorf("%s has no licence file", module)
		}
		for _, name := range names {
			paths[module+": "+name] = filepath.Join(root, name)
		}
	}
	out := bytes.NewBufferString("The stoker binary includes the following software, under these terms.\n")
	for _, heading := range slices.Sorted(maps.Keys(paths)) {
		text, err := os.ReadFile(paths[heading])
		if err != nil {
			return nil, err
		}
		fmt.Fprintf(out, "\n==== %s ====\n\n%s\n", heading, bytes.TrimRight(text, "\r\n"))
	}
	return out.Bytes(), nil
}

// noticesAbove lists the licence files in dir and in each folder up to root, relative to root.
func noticesAbove(root, dir string) (names []string, err error) {
	if dir, err = filepath.Rel(root, dir); err != nil {
		return nil, err
	}
	for ; ; dir = filepath.Dir(dir) {
		entries, err := os.ReadDir(filepath.Join(root, dir))
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if !entry.IsDir() && noticeName.MatchString(entry.Name()) {
				names = append(names, filepath.Join(dir, entry.Name()))
			}
		}
		if dir == filepath.Dir(dir) {
			return names, nil
		}
	}
}

package main

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

// writeChart packs the Helm chart in dir under the release's number. Helm takes only semantic versions.
func writeChart(out, dir, version string, at time.Time) error {
	number := strings.TrimPrefix(version, "v")
	if !regexp.MustCompile(`^\d+\.\d+\.\d+([+-]|$)`).MatchString(number) {
		number = "0.0.0+" + version
	}
	var files []file
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(filepath.Join(dir, name))
		if name == "Chart.yaml" {
			data = bytes.Replace(data, []byte("\nversion: 0.0.0\n"), []byte("\nversion: "+number+"\n"), 1)
		}
		files = append(files, file{name, 0o644, data})
		return err
	})
	if err != nil {
		return err
	}
	packed, err := pack("stoker", at, files)
	if err != nil {
		return err
	}
	return save(out, "stoker-"+number+".tgz", packed)
}

// Archive builds Stoker for each OS/ARCH that it is given, and packs each binary
// with its licences. Nothing of the machine or the hour reaches an archive.
package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

const command = "./cmd/stoker"

func main() {
	version := flag.String("version", "", "what stoker --version prints")
	seconds := flag.Int64("time", 0, "the files' time, in seconds since 1970")
	out := flag.String("out", "dist", "folder for the archives")
	chart := flag.String("chart", "", "folder of a Helm chart to pack too")
	flag.Parse()
	for _, platform := range flag.Args() {
		if err := write(*out, *version, platform, time.Unix(*seconds, 0)); err != nil {
			fmt.Fprintf(os.Stderr, "archive: %s: %v\n", platform, err)
			os.Exit(1)
		}
	}
	if *chart != "" {
		if err := writeChart(*out, *chart, *version, time.Unix(*seconds, 0)); err != nil {
			fmt.Fprintf(os.Stderr, "archive: %s: %v\n", *chart, err)
			os.Exit(1)
		}
	}
}

// A target is a platform to build for, in the module at root.
type target struct{ root, system, arch string }

// goCommand runs go with every setting that shapes a binary fixed, and returns its output.
func (t target) goCommand(args ...string) ([]byte, error) {
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Stderr = t.root, os.Stderr
	cmd.Env = append(os.Environ(), "GOOS="+t.system, "GOARCH="+t.arch, "CGO_ENABLED=0",
		"GOAMD64=v1", "GOARM64=v8.0", "GOEXPERIMENT=", "GOFIPS140=off", "GOFLAGS=-mod=readonly", "GOWORK=off")
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go %s: %w", args[0], err)
	}
	return out, nil
}

func (t target) build(version string) ([]byte, error) {
	scratch, err := os.MkdirTemp("", "stoker-archive")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(scratch)
	binary := filepath.Join(scratch, "stoker")
	if _, err := t.goCommand("build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w -X main.version="+version, "-o", binary, command); err != nil {
		return nil, err
	}
	return os.ReadFile(binary)
}

func write(out, version, platform string, at time.Time) error {
	system, arch, ok := strings.Cut(platform, "/")
	if !ok {
		return errors.New("a platform is OS/ARCH, such as linux/arm64")
	}
	if !regexp.MustCompile(`^[\w.+-]+$`).MatchString(version) {
		return fmt.Errorf("the version %q cannot be part of a file's name", version)
	}
	t := target{".", system, arch}
	binary, err := t.build(version)
	if err != nil {
		return err
	}
	licence, err := os.ReadFile("LICENSE")
	if err != nil {
		return err
	}
	others, err := t.notices()
	if err != nil {
		return err
	}
	name := strings.Join([]string{"stoker", version, system, arch}, "-")
	packed, err := pack(name, at, []file{{"stoker", 0o755, binary}, {"LICENSE", 0o644, licence}, {"THIRD_PARTY_NOTICES", 0o644, others}})
	if err != nil {
		return err
	}
	return save(out, name+".tar.gz", packed)
}

func save(out, name string, data []byte) error {
	if err := os.MkdirAll(out, 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(out, name), data, 0o644)
}

type file struct {
	name string
	mode int64
	data []byte
}

// pack returns a gzipped tar file of one folder.
func pack(folder string, at time.Time, files []file) ([]byte, error) {
	var out bytes.Buffer
	zipped := gzip.NewWriter(&out)
	archive := tar.NewWriter(zipped)
	for _, f := range files {
		if err := archive.WriteHeader(&tar.Header{Name: folder + "/" + f.name, Mode: f.mode, Size: int64(len(f.data)), ModTime: at}); err != nil {
			return nil, err
		}
		if _, err := archive.Write(f.data); err != nil {
			return nil, err
		}
	}
	err := errors.Join(archive.Close(), zipped.Close())
	return out.Bytes(), err
}

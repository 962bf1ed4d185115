package main

import (
	"fmt"
	"log/slog"

	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/internal/store/disk"
)

const (
	defaultHostSize = 4 << 30
	defaultDiskSize = 16 << 30
)

// hostSize returns the size of the host tier, given --host-size or 0, and the container's memory limit or 0.
func hostSize(given byteSize, limit uint64, log *slog.Logger) byteSize {
	switch {
	case given != 0:
		if limit != 0 && uint64(given) > limit {
			log.Warn("--host-size is over the container's memory limit, so the store may be killed as it fills", "host", given.text(), "limit", humanize.IBytes(limit))
		}
		return given
	case limit != 0 && limit/2 < defaultHostSize: // The other half is for the store's tables and buffers.
		size := byteSize(limit / 2)
		log.Info("the host tier takes half of the container's memory limit; --host-size sets another size", "host", size.text(), "limit", humanize.IBytes(limit))
		return size
	}
	return defaultHostSize
}

// diskSize returns the cap on a folder, given --disk-size or 0.
func diskSize(given byteSize, dir string, log *slog.Logger) (byteSize, error) {
	if given != 0 || dir == "" {
		return given, nil
	}
	held, err := disk.CapToKeep(dir)
	if err != nil {
		return 0, fmt.Errorf("--disk-dir: %w", err)
	}
	if held > defaultDiskSize {
		log.Info("the disk tier keeps the size that its files have, which is over the default; --disk-size sets another", "disk", byteSize(held).text())
	}
	return byteSize(max(held, defaultDiskSize)), nil
}

func (s byteSize) text() string { return humanize.IBytes(uint64(s)) }

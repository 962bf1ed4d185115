package main

import (
	"fmt"
	"log/slog"
	"os"

	"github.com/stoker-llm/stoker/internal/store/object"
)

// s3Tier returns the tier that --s3 names, which has yet to be started, or nil.
func (c *storeCommand) s3Tier(log *slog.Logger) (tier *object.Tier, err error) {
	if c.S3 == "" {
		return nil, nil
	}
	location, err := object.ParseLocation(c.S3, os.Getenv)
	if err == nil {
		tier, err = object.New(location, log)
	}
	if err != nil {
		return nil, fmt.Errorf("--s3: %w", err)
	}
	return tier, nil
}

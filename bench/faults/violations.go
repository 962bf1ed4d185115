package main

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

// maxViolations bounds the failures that are described.
const maxViolations = 10

// violations collects the first things that go wrong in a run.
type violations struct {
	reporting sync.Mutex
	first     []error
}

func (v *violations) report(err error) {
	v.reporting.Lock()
	defer v.reporting.Unlock()
	if err != nil && len(v.first) < maxViolations {
		v.first = append(v.first, fmt.Errorf("%s: %w", time.Now().Format("15:04:05.000"), err))
	}
}

func (v *violations) joined() error {
	v.reporting.Lock()
	defer v.reporting.Unlock()
	return errors.Join(v.first...)
}

package engine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// An engine needs only /v1/models to be used. Its other pages are optional: one
// that it lacks tells nothing, and one that fails is also listed in Info.Broken.

// pageTimeout bounds a probe's wait for one optional page.
const pageTimeout = 5 * time.Second

// try runs a reading of an optional page, and returns the line for Info.Broken if it fails.
// A line is the same each time, since an agent registers anew whenever one changes.
func (c *Client) try(ctx context.Context, path string, read func(context.Context) error) (line string) {
	ctx, cancel := context.WithTimeout(ctx, c.pageTimeout)
	defer cancel()
	err := read(ctx)
	if err == nil || isAbsent(err) {
		return ""
	}
	page, _, _ := strings.Cut(path, "?")
	if e, ok := errors.AsType[*statusError](err); ok {
		return strings.TrimSpace(fmt.Sprintf("%s answers %d %s", page, e.status, http.StatusText(e.status)))
	}
	if e, ok := errors.AsType[net.Error](err); ok && e.Timeout() {
		return page + " does not answer in time"
	}
	return page + " gives no whole reply"
}

// optionalJSON returns an optional page, or the zero Result.
func (c *Client) optionalJSON(ctx context.Context, info *Info, path string) (page gjson.Result) {
	info.addBroken(c.try(ctx, path, func(ctx context.Context) (err error) {
		page, err = c.getJSON(ctx, path)
		return err
	}))
	return page
}

func (i *Info) addBroken(line string) {
	if line != "" && !i.isBroken(pageOf(line)) {
		i.Broken = append(i.Broken, line)
	}
}

func (i *Info) isBroken(page string) bool {
	return slices.ContainsFunc(i.Broken, func(line string) bool { return pageOf(line) == page })
}

// Lacks reports whether a page is broken for i that other was read from.
func (i *Info) Lacks(other *Info) bool {
	return slices.ContainsFunc(i.Broken, func(line string) bool { return !other.isBroken(pageOf(line)) })
}

func pageOf(line string) string {
	page, _, _ := strings.Cut(line, " ")
	return page
}

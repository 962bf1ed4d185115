// Package openapi holds the OpenAPI files of the admin ports. Its tests write
// them from a table of operations and the replies' Go types, and check them
// against the handlers.
package openapi

import (
	_ "embed"
	"io"
	"net/http"
)

//go:generate go test -run TestFilesAreCurrent -update

// A File is an OpenAPI document in JSON, which serves itself.
type File string

var (
	// Router describes the router's admin port.
	//go:embed router.json
	Router File
	// Store describes the store's admin port.
	//go:embed store.json
	Store File
)

func (f File) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_, _ = io.WriteString(w, string(f)) // A client that has left needs no reply.
}

package admin

import (
	"embed"
	"io/fs"
	"net/http"
	"path"
	"strings"
)

// The dashboard's files are static and carry no data: its scripts fetch that from the admin routes.
//
//go:embed dashboard
var pageFiles embed.FS

// pagePolicy lets the page load and call only its own origin. Trusted types make
// the browser refuse any string as markup, so a name can only ever be text.
const pagePolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// contentTypes stands in for the system's table, where a wrong entry would stop the scripts.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8",
	".css":  "text/css; charset=utf-8",
	".js":   "text/javascript; charset=utf-8",
	".svg":  "image/svg+xml",
}

// servePage sends the page for "/", or the file under "/assets/" that the request
// names. If there is no such file it sends nothing and returns false.
func servePage(w http.ResponseWriter, r *http.Request) bool {
	name := strings.TrimPrefix(r.URL.Path, "/")
	if name == "" {
		name = "index.html"
	}
	data, err := fs.ReadFile(pageFiles, "dashboard/"+name)
	if err != nil {
		return false
	}
	header := w.Header()
	header.Set("Content-Type", contentTypes[path.Ext(name)])
	header.Set("Content-Security-Policy", pagePolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("Cache-Control", "no-cache") // An upgrade must not mix old scripts with new.
	_, _ = w.Write(data)                    // A client that has left needs no reply.
	return true
}

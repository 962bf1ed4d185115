package access

import (
	"errors"
	"io"
	"net/http"
	"time"
)

// Many clients read no reply until they have sent their whole request, and closing a socket with
// unread bytes resets it. So after an early refusal, the rest of the upload is read and thrown away.
const (
	// lingerTime and lingerBytes bound that, and lingerSilence ends it sooner.
	lingerTime, lingerSilence = 30 * time.Second, 5 * time.Second
	lingerBytes               = 256 << 20
	// restWait is how long a refusal waits for the rest of a small body, so that the connection can be kept.
	restWait = 250 * time.Millisecond
)

// A watchedBody notes whether a request's body was read to its end.
type watchedBody struct {
	io.ReadCloser
	ended bool
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.ended = b.ended || errors.Is(err, io.EOF)
	return n, err
}

// serve runs a handler, and has the connection linger if that leaves some of the body unread.
func (c *conn) serve(handler http.Handler, w http.ResponseWriter, r *http.Request) {
	if r.ContentLength == 0 {
		handler.ServeHTTP(w, r)
		return
	}
	c.body = watchedBody{ReadCloser: r.Body}
	r.Body = &c.body
	handler.ServeHTTP(w, r)
	if !c.body.ended {
		c.unread.Store(true)
		_ = c.SetReadDeadline(time.Now().Add(restWait)) // It fails only when closed.
	}
}

// CloseWrite ends the reply to a client that may still be sending, and waits for that to hang up.
func (c *conn) CloseWrite() error {
	c.unread.Store(false)
	err := c.Conn.(interface{ CloseWrite() error }).CloseWrite()
	if err == nil {
		c.discard()
	}
	return err
}

// Close lingers only when the connection's own goroutine calls it: a server that stops closes its listener first.
func (c *conn) Close() error {
	select {
	case <-c.listener.closed:
	default:
		if c.unread.Load() {
			_ = c.CloseWrite() // The client may have gone.
		}
	}
	return c.Conn.Close()
}

func (c *conn) discard() {
	buffer, end := make([]byte, 32<<10), time.Now().Add(lingerTime)
	for left := lingerBytes; left > 0; {
		_ = c.socket.SetReadDeadline(time.Now().Add(min(lingerSilence, time.Until(end)))) // If it fails, so does the read.
		n, err := c.socket.Read(buffer)
		if err != nil {
			return
		}
		left -= n
	}
}

package access

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
)

func post(length int, headers string) string {
	return fmt.Sprintf("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n%s\r\n", length, headers)
}

// sendThenRead reads nothing until all of text has been sent, as urllib and httpx do.
func sendThenRead(c net.Conn, text string) string {
	if _, err := io.WriteString(c, text); err != nil {
		return err.Error()
	}
	return ask(c, "")
}

func TestAnEarlyReplyReachesAClientThatIsStillSending(t *testing.T) {
	body := strings.Repeat("a", 24<<20) // More than the sockets' buffers hold.
	plainAndSecure(t, PortConfig{}, func(t *testing.T, dial func() net.Conn, served string) {
		for name, text := range map[string]string{
			"kept":      post(len(body), "") + body,
			"closing":   post(len(body), "Connection: close\r\n") + body,
			"impatient": post(len(body), "Expect: 100-continue\r\n") + body,
			"chunked":   fmt.Sprintf("POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", len(body), body),
			"waiting":   post(len(body), "Expect: 100-continue\r\n"),
			"stalled":   post(1000, "") + "a",
		} {
			if got := sendThenRead(dial(), text); got != served {
				t.Errorf("%s: %s", name, got)
			}
		}
		c := dial()
		for range 2 {
			if got := sendThenRead(c, post(2, "")+"{}"); got != served {
				t.Errorf("a small body on a kept connection: %s", got)
			}
		}
	})
}

func TestTheLimitOfConnectionsIsToldToAClientThatIsStillSending(t *testing.T) {
	dial := serve(t, PortConfig{MaxConnections: 1}, nil)
	ask(dial(), get("/", ""))
	wantRefusal(t, sendThenRead(dial(), post(8<<20, "Connection: close\r\n")+strings.Repeat("a", 8<<20)), "503", "limit of 1 connections")
}

func TestAnEndlessUploadIsCutOff(t *testing.T) {
	t.Parallel()
	c := serve(t, PortConfig{}, nil)()
	_, err := io.WriteString(c, post(1<<40, ""))
	if reply, bad := http.ReadResponse(bufio.NewReader(c), nil); bad != nil || reply.Body.Close() != nil || !reply.Close {
		t.Fatalf("got %+v, %v", reply, bad)
	}
	sent := 0
	for piece := make([]byte, 1<<20); err == nil && sent < 2*lingerBytes; sent += len(piece) {
		_, err = c.Write(piece)
	}
	if sent < lingerBytes || err == nil {
		t.Errorf("after %d MiB: %v", sent>>20, err)
	}
}

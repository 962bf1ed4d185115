package httpjson

import (
	"encoding/json/jsontext"
	"errors"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
)

func TestReplies(t *testing.T) {
	type fields struct {
		List  []int `json:"list"`
		Count int   `json:"count,omitempty"`
	}
	for _, c := range []struct {
		reply  any
		status int
		body   string
	}{
		{fields{}, 202, `{"list":null}`},
		{jsontext.Value(`{"list":[]}` + "\n"), 202, `{"list":[]}`},
		{errors.New(`no "x"`), 202, `{"error":{"message":"no \"x\""}}`},
		{math.NaN(), 500, `{"error":{"message":"json: unsupported value: NaN"}}`},
	} {
		got := httptest.NewRecorder()
		Handler(func(*http.Request) (int, any) { return http.StatusAccepted, c.reply }).ServeHTTP(got, nil)
		if got.Code != c.status || got.Body.String() != c.body+"\n" || got.Header().Get("Content-Type") != "application/json" {
			t.Errorf("%v: got %d %v %s, want %d %s", c.reply, got.Code, got.Header(), got.Body, c.status, c.body)
		}
	}
}

func TestReadBody(t *testing.T) {
	for want, body := range map[int]io.Reader{
		200: strings.NewReader("1234"), 413: strings.NewReader("12345"), 400: iotest.ErrReader(io.ErrUnexpectedEOF),
	} {
		got, status, err := ReadBody(httptest.NewRequest(http.MethodPost, "/", body), 4)
		if taken := want == 200; status != want || (err == nil) != taken || (string(got) == "1234") != taken {
			t.Errorf("got %q, %d, %v; want the status %d", got, status, err, want)
		}
	}
}

package bus

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
)

// FuzzAddress checks that an error is one line, which quotes nothing of what may be a password.
func FuzzAddress(f *testing.F) {
	for _, text := range []string{"nats://user:hush@a:4222,tls://b", "hush@127.0.0.1:4222", "hush://[::1]:99999/%zz"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, config := range []Config{{URL: text}, {Listen: text}} {
			if err := config.Check(); err != nil && (strings.Contains(err.Error(), "hush") || strings.Contains(err.Error(), "\n")) {
				t.Fatalf("the error is %q", err)
			}
		}
	})
}

// FuzzUnseal checks that only what seal makes is let through.
func FuzzUnseal(f *testing.F) {
	f.Add(seal([]byte("payload")))
	f.Add([]byte{magic})
	f.Add([]byte{magic, Version + 1})
	f.Fuzz(func(t *testing.T, data []byte) {
		b := &Bus{log: slog.New(slog.DiscardHandler), warned: map[string]time.Time{}}
		if payload, err := b.unseal(&nats.Msg{Data: data}); err == nil && !bytes.Equal(seal(payload), data) {
			t.Fatalf("%q gave %q", data, payload)
		}
	})
}

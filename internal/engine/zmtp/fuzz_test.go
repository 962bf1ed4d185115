package zmtp

import "testing"

func FuzzParseEndpoint(f *testing.F) {
	for _, text := range []string{"tcp://*:5557", "tcp://[::1]:1", "ipc:///tmp/a b", "tcp://user@host:0"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		endpoint, err := ParseEndpoint(text)
		if err != nil {
			return
		}
		if again, err := ParseEndpoint(endpoint.String()); err != nil || again != endpoint || endpoint.IsZero() {
			t.Fatalf("%+v became %+v, %v", endpoint, again, err)
		}
	})
}

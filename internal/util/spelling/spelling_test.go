package spelling

import "testing"

func TestNearest(t *testing.T) {
	names := []string{"listen", "max-body", "max-body-memory", "worker", "workers-file"}
	for word, want := range map[string]string{
		"wroker": "worker", "workers": "worker", "MAX_BODY": "max-body", "maxBodyMemory": "max-body-memory", "--listen": "listen", "worker-file": "workers-file",
	} {
		if got, alike := Nearest(word, names); got != want || !alike {
			t.Errorf("%s: got %s, %v; want %s", word, got, alike, want)
		}
	}
	for _, secret := range []string{"sk-4f9a0c77e1", "max-body-memory=secret"} {
		if got, alike := Nearest(secret, names); got == "" || alike {
			t.Errorf("%s is taken for %q, %v", secret, got, alike)
		}
	}
}

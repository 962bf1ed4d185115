package main

import (
	"net"
	"slices"
	"strings"
	"testing"
)

func TestServeNamesBadInput(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	for flags, want := range map[string]string{
		"--wroker a":                       "--wroker",
		"--worker htp://a":                 "htp",
		"--worker=":                        "--worker",
		"--admin=":                         "--admin: the address is empty",
		"--kube-selector app:vllm":         "--kube-selector",
		"--kube-port 8000":                 "need --kube-selector",
		"--policy fastest":                 "fastest",
		"--max-body lots":                  "lots",
		"--predicted-ttl=-1s":              "--predicted-ttl",
		"--tokenizer ./absent/folder":      "absent/folder",
		"--api-key=":                       "empty",
		"--api-key one,two":                "once for each key",
		"--record absent/folder/x":         "absent/folder",
		"--admin " + taken.Addr().String(): "--admin",
	} {
		err := run(append([]string{"serve", "--listen", "127.0.0.1:0"}, strings.Fields(flags)...))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error that names %q", flags, err, want)
		}
	}
}

func TestPairs(t *testing.T) {
	got := pairs([]string{"a=x b=y", "c=/my models/z"})
	if want := []string{"a=x", "b=y", "c=/my models/z"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWords(t *testing.T) {
	got := words([]string{"a:1,id=x b:2", "c:3, id=y\n", " "})
	if want := []string{"a:1,id=x", "b:2", "c:3,id=y", ""}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

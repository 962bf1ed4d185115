package engine

import (
	"encoding/json/v2"
	"fmt"
	"strings"
	"testing"
)

var goodSpecs = map[string]Spec{
	"10.0.0.5:8000":                {URL: "http://10.0.0.5:8000", ID: "10.0.0.5:8000"},
	" HTTP://gpu1:8000/v1/ ,":      {URL: "http://gpu1:8000", ID: "gpu1:8000"},
	"https://gpu1/team/v1":         {URL: "https://gpu1/team", ID: "gpu1:443"},
	"gpu1/":                        {URL: "http://gpu1", ID: "gpu1:80"},
	"v1":                           {URL: "http://v1", ID: "v1:80"},
	"[::1]:8000, id=a, events=off": {URL: "http://[::1]:8000", ID: "a", Events: Off},
	"127.0.0.1:1,advertise=gpu1:2/v1,store=/run/s.sock":  {URL: "http://127.0.0.1:1", ID: "gpu1:2", Advertise: "http://gpu1:2", Store: "/run/s.sock"},
	"a:1,events=tcp://a:5557,replay=a:5558":              {URL: "http://a:1", ID: "a:1", Events: "tcp://a:5557", Replay: "tcp://a:5558"},
	"a:1,hosts=a+10.0.0.2+[::1]":                         {URL: "http://a:1", ID: "a:1", Hosts: "a+10.0.0.2+::1"},
	"a:1,events=5557,replay=:5558":                       {URL: "http://a:1", ID: "a:1", Events: "tcp://*:5557", Replay: "tcp://*:5558"},
	"a:1,events=bind:tcp://10.0.0.1:5557,replay=off":     {URL: "http://a:1", ID: "a:1", Events: "bind:tcp://10.0.0.1:5557", Replay: Off},
	"a:1,events=ipc:///run/kv":                           {URL: "http://a:1", ID: "a:1", Events: "ipc:///run/kv"},
	"a:1,block-size=64,cache-tokens=1.5M,duplicates=set": {URL: "http://a:1", ID: "a:1", BlockSize: 64, CacheTokens: 1_500_000, Repeats: true},
	"a:1,cache-tokens=8576,duplicates=count":             {URL: "http://a:1", ID: "a:1", CacheTokens: 8576},
}

func TestParseSpec(t *testing.T) {
	for text, want := range goodSpecs {
		if want.Advertise == "" {
			want.Advertise = want.URL
		}
		if got, err := ParseSpec(text); err != nil || got != want {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
	}
}

var badSpecs = map[string]string{
	"":                           "the URL is missing",
	"8000":                       "did you mean 127.0.0.1:8000",
	":8000":                      "want a URL such as",
	"id=a":                       "want a URL such as",
	"http:/a:1":                  "want a URL such as",
	"htp://a:1":                  `the scheme is "htp"`,
	"a:80x":                      `invalid port ":80x"`,
	"a:70000":                    "want a port from 1 to 65535",
	"a b\n":                      "bad URL",
	"a:1,b:2":                    "each worker needs its own --worker",
	"a:1,event=tcp://a:1":        `"event": unknown override`,
	"a:1,id=":                    `"id": want a value`,
	"a:1,id=x\ny":                `"id": want a value`,
	"a:1,id=a,id=b":              "id= is given twice",
	"a:1,events=http://a:1":      `"events": want tcp://HOST:PORT`,
	"a:1,replay=a":               `"replay": want tcp://HOST:PORT`,
	"a:1,hosts=a:5557+b":         `"hosts": want names or addresses with no ports`,
	"a:1,events=off,replay=5558": "replay= has no use",
	"a:1,block-size=0":           `"block-size": want a number`,
	"a:1,cache-tokens=8GiB":      `"cache-tokens": want a number of tokens`,
	"a:1,duplicates=yes":         "want count or set",

	"http://u:hunter2@a:x":          `invalid port ":x"`,
	"http://u:hunter2@a:1,idd=1":    "unknown override",
	"http://u:hunter2,x@a:1":        "percent-encode",
	"http://u:1/hunter2@a:1":        "percent-encode",
	"http://u:hunter2#@a:1":         "percent-encode",
	"a:1,advertise=u:hunter2@b:1":   "in the first URL",
	"a:1?token=hunter2":             "cannot have a query",
	"a:x,api-key=hunter2":           "invalid port",
	"a:1,apikey=x@hunter2":          "unknown override",
	"a:1,token=hunter2":             "unknown override",
	"a:1,api-key:hunter2":           "not KEY=VALUE",
	"u:hunter2@a:1,api-key=hunter2": "give it once",
}

func TestSpecMistakes(t *testing.T) {
	for text, want := range badSpecs {
		_, err := ParseSpec(text)
		if got := fmt.Sprint(err); !strings.Contains(got, want) || strings.Contains(got, "\n") || strings.Contains(got, "hunter2") {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func TestCredentialsStayHidden(t *testing.T) {
	for text, want := range map[string]string{"u:hunter2@a:1": "Basic dTpodW50ZXIy", "a:1,api-key=hunter2": "Bearer hunter2"} {
		spec := must(ParseSpec(text))
		shown := fmt.Sprintf("%v %+v %#v %s", spec, &spec, spec, must(json.Marshal(spec)))
		if spec.Authorization() != want || spec.ID != "a:1" || strings.Contains(shown, "hunter2") || strings.Contains(shown, "dTpo") {
			t.Errorf("%q gives %q and shows as %s", text, spec.Authorization(), shown)
		}
	}
}

// FuzzParseSpec checks that a spec survives String, and that an error is one line.
func FuzzParseSpec(f *testing.F) {
	for text := range goodSpecs {
		f.Add(text)
	}
	for text := range badSpecs {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		spec, err := ParseSpec(text)
		if err != nil {
			if strings.ContainsAny(err.Error(), "\r\n") {
				t.Fatalf("the error is %q", err)
			}
			return
		}
		spec.authorization = ""
		if again, err := ParseSpec(spec.String()); err != nil || again != spec {
			t.Fatalf("%q became %q, %v", spec, again, err)
		}
	})
}

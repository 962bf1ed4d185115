package object

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/stoker-llm/stoker/internal/store"
)

// variables returns a getenv for NAME=VALUE pairs.
func variables(pairs string) func(string) string {
	return func(name string) string {
		for pair := range strings.FieldsSeq(pairs) {
			if value, ok := strings.CutPrefix(pair, name+"="); ok {
				return value
			}
		}
		return ""
	}
}

func TestParseLocation(t *testing.T) {
	for _, c := range [][3]string{
		{"s3://bucket", "", "https://s3.amazonaws.com/bucket "},
		{"S3://my.bucket/a/b/", "AWS_DEFAULT_REGION=eu-west-2", "https://s3.amazonaws.com/my.bucket/a/b eu-west-2"},
		{"s3://bucket/a", "AWS_ENDPOINT_URL=http://minio:9000/ AWS_REGION=here AWS_DEFAULT_REGION=there", "http://minio:9000/bucket/a here"},
		{"s3://bucket", "AWS_ENDPOINT_URL=http://all AWS_ENDPOINT_URL_S3=https://own", "https://own/bucket "},
		{"http://[::1]:8333/bucket/me@home", "AWS_ENDPOINT_URL=http://unused", "http://[::1]:8333/bucket/me@home "},
		{"https://s3.eu-west-1.amazonaws.com/bucket/a", "AWS_REGION=us-east-2", "https://s3.eu-west-1.amazonaws.com/bucket/a eu-west-1"},
		{"https://my.bucket.s3.eu-west-1.amazonaws.com/a", "", "https://s3.eu-west-1.amazonaws.com/my.bucket/a eu-west-1"},
	} {
		l, err := ParseLocation(c[0], variables(c[1]))
		if got := l.String() + " " + l.region; err != nil || got != c[2] {
			t.Errorf("%s with %q: got %q, %v; want %q", c[0], c[1], got, err, c[2])
		}
	}
}

func TestWrongLocationsAreNamedButNotQuoted(t *testing.T) {
	for _, c := range [][3]string{
		{"canary/prefix", "", "want s3://"},
		{"canary:9000/bucket", "", "want s3://"},
		{"gs://canary", "", "want s3://"},
		{"s3://", "", "want s3://"},
		{"s3://canary:9000/bucket", "", "not a server"},
		{"http://canary:9000", "", "names no bucket"},
		{"http://canary:99999/bucket", "", "port"},
		{"http://host/b", "", "3 to 63"},
		{"s3://bucket/canary//b", "", `no "//"`},
		{"s3://bucket/../canary", "", `no "//"`},
		{"s3://bucket/" + strings.Repeat("canary", 200), "", "at most 900"},
		{"s3://id:canary@bucket", "", "no keys"},
		{"https://id:canary/with/slashes@host/bucket", "", "no keys"},
		{"https://id:123/canary@host/bucket", "", "3 to 63"},
		{"https://host/bucket?X-Amz-Signature=canary", "", "no ?"},
		{"s3://bucket", "AWS_ENDPOINT_URL=canary:9000", "AWS_ENDPOINT_URL must"},
		{"s3://bucket", "AWS_ENDPOINT_URL_S3=http://id:canary@host", "AWS_ENDPOINT_URL_S3 must"},
	} {
		if _, err := ParseLocation(c[0], variables(c[1])); err == nil || !strings.Contains(err.Error(), c[2]) || strings.Contains(err.Error(), "canary") {
			t.Errorf("%.50s with %q: got %v, want %q", c[0], c[1], err, c[2])
		}
	}
}

func FuzzParseLocation(f *testing.F) {
	f.Add("s3://bucket/a/b")
	f.Add("https://bucket.s3.eu-west-1.amazonaws.com:443/a%20b")
	f.Fuzz(func(t *testing.T, text string) {
		l, err := ParseLocation(text, variables(""))
		if err == nil && (l.host == "" || l.bucket == "" || strings.Contains(l.host, "@") || strings.Contains("/"+l.prefix, "/../")) {
			t.Errorf("%q gives %#v", text, l)
		}
	})
}

// The providers are only listed here, and never asked.
func TestTheMetadataServiceCanBeLeftAlone(t *testing.T) {
	for pairs, want := range map[string]int{"": 3, "AWS_EC2_METADATA_DISABLED=True": 2, "AWS_EC2_METADATA_DISABLED=true AWS_WEB_IDENTITY_TOKEN_FILE=token": 3} {
		equal(t, "providers with "+pairs, len(providers(variables(pairs))), want)
	}
}

type countedProvider struct {
	credentials.Static
	asked int
}

func (p *countedProvider) RetrieveWithCredContext(*credentials.CredContext) (credentials.Value, error) {
	p.asked++
	return credentials.Value{}, os.ErrNotExist
}

func TestAFruitlessSearchIsNotRepeatedAtOnce(t *testing.T) {
	provider := new(countedProvider)
	s := &search{ctx: t.Context(), Chain: credentials.Chain{Providers: []credentials.Provider{provider}}}
	found := credentials.New(s)
	for range 3 {
		equal(t, "unsigned", must(found.GetWithContext(nil)).SignerType.IsAnonymous(), true)
	}
	equal(t, "searches", provider.asked, 1)
	s.searched = s.searched.Add(-2 * searchPause)
	must(found.GetWithContext(nil))
	equal(t, "searches for a server that needs no keys", provider.asked, 1)
	s.refused.Store(true)
	must(found.GetWithContext(nil))
	equal(t, "searches after a refusal", provider.asked, 2)
}

func TestCredentialsFileAndCertificateBundle(t *testing.T) {
	var signed atomic.Value
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		signed.Store(r.Header.Get("Authorization"))
		fmt.Fprint(w, "<ListBucketResult/>")
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	file := func(data []byte) string {
		path := filepath.Join(t.TempDir(), "file")
		equal(t, "the error", os.WriteFile(path, data, 0o600), nil)
		return path
	}
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", file([]byte("[cache]\naws_access_key_id = from-file\naws_secret_access_key = canary\n")))
	t.Setenv("AWS_CONFIG_FILE", file(nil))
	t.Setenv("AWS_PROFILE", "cache")
	for _, name := range []string{
		"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY", "AWS_SECRET_KEY", "AWS_CA_BUNDLE",
		"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI",
	} {
		t.Setenv(name, "")
	}
	config := store.Config{HostBytes: 1 << 20}
	boot(t, server.URL+"/bucket", config).awaitProblem("certificate is not trusted")
	t.Setenv("AWS_CA_BUNDLE", file(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	boot(t, server.URL+"/bucket", config).ready()
	if got := signed.Load().(string); !strings.Contains(got, "Credential=from-file/") {
		t.Errorf("the request was signed with %q", got)
	}
}

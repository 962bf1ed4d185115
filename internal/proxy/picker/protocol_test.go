package picker_test

import (
	"crypto/tls"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A peer is gRPC's own client, which stands for a gateway other than Envoy.
type peer struct {
	*grpc.ClientConn
	t *testing.T
}

func (r *rig) dial() peer {
	conn, err := grpc.NewClient("passthrough:///"+r.Picker.Address, grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{InsecureSkipVerify: true})))
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { conn.Close() })
	return peer{conn, r.t}
}

func (p peer) status(service string) string {
	got, err := health.NewHealthClient(p).Check(p.t.Context(), &health.HealthCheckRequest{Service: service})
	if err != nil {
		return status.Code(err).String()
	}
	return got.Status.String()
}

// ask sends a chat's headers, and then its body unless that is empty. It returns the first answer.
func (p peer) ask(body string) *extproc.ProcessingResponse {
	p.t.Helper()
	stream, err := extproc.NewExternalProcessorClient(p).Process(p.t.Context())
	if err != nil {
		p.t.Fatal(err)
	}
	headers := &extproc.HttpHeaders{Headers: &core.HeaderMap{Headers: []*core.HeaderValue{{Key: ":method", Value: "POST"}, {Key: ":path", Value: chatPath}}}}
	_ = stream.Send(&extproc.ProcessingRequest{Request: &extproc.ProcessingRequest_RequestHeaders{RequestHeaders: headers}})
	if body != "" {
		_ = stream.Send(&extproc.ProcessingRequest{Request: &extproc.ProcessingRequest_RequestBody{RequestBody: &extproc.HttpBody{Body: []byte(body), EndOfStream: true}}})
	}
	answer, err := stream.Recv()
	if err != nil {
		p.t.Fatal(err)
	}
	return answer
}

func TestHealthFollowsTheRouters(t *testing.T) {
	t.Parallel()
	_, id := startRecorder(t)
	r := startAlone(t, []string{id})
	p := r.dial()
	watch, err := health.NewHealthClient(p).Watch(t.Context(), &health.HealthCheckRequest{Service: "readiness"})
	if err != nil {
		t.Fatal(err)
	}
	check := func(ready string) {
		t.Helper()
		for service, want := range map[string]string{"liveness": "SERVING", "": ready, "readiness": ready, "envoy.service.ext_proc.v3.ExternalProcessor": ready, "other": "NotFound"} {
			if got := p.status(service); got != want {
				t.Errorf("%q is %s, want %s", service, got, want)
			}
		}
		if got, err := watch.Recv(); got.GetStatus().String() != ready {
			t.Errorf("the watcher heard %v (%v), want %s", got, err, ready)
		}
	}
	check("SERVING")
	<-r.Fleet.Worker(id).Drain()
	r.await("/health to fail", func() bool { return !r.Fleet.Ready() })
	check("NOT_SERVING")
}

func TestAGatewayThatDoesNotStateItsModes(t *testing.T) {
	t.Parallel()
	_, id := startRecorder(t)
	p := startAlone(t, []string{id}).dial()
	answer := p.ask(`{"messages":[]}`)
	inHeader := ""
	for _, h := range answer.GetRequestHeaders().GetResponse().GetHeaderMutation().GetSetHeaders() {
		if h.Header.Key == envoytest.Destination {
			inHeader = string(h.Header.RawValue)
		}
	}
	if inMetadata := answer.DynamicMetadata.GetFields()["envoy.lb"].GetStructValue().GetFields()[envoytest.Destination].GetStringValue(); inHeader != id || inMetadata != id {
		t.Errorf("the destination is %q in the header and %q in the metadata", inHeader, inMetadata)
	}
	if refusal := p.ask("").GetImmediateResponse(); refusal.GetStatus().GetCode() != 500 || !strings.Contains(string(refusal.GetBody()), "request_body_mode") {
		t.Errorf("a gateway that sent no body was told %v", refusal)
	}
}

func TestAGivenCertificateIsPresented(t *testing.T) {
	t.Parallel()
	own, err := access.SelfSigned()
	if err != nil {
		t.Fatal(err)
	}
	r := startAlone(t, nil, func(c *server.Config) { c.Picker.TLS = &tls.Config{Certificates: []tls.Certificate{own}} })
	conn, err := tls.Dial("tcp", r.Picker.Address, &tls.Config{InsecureSkipVerify: true})
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if string(conn.ConnectionState().PeerCertificates[0].Raw) != string(own.Certificate[0]) {
		t.Error("the picker presented another certificate")
	}
}

func TestAMismatchOfTLSIsNamed(t *testing.T) {
	t.Parallel()
	r := start(t, nil, func(c *server.Config) { c.Picker.Plaintext = true })
	r.want(r.post(chatPath, chat("Hi")), 500)
	r.await("the log", func() bool { return strings.Contains(r.log.String(), "with TLS, which --picker-plaintext") })

	r = startAlone(t, nil)
	conn, err := net.Dial("tcp", r.Picker.Address)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_, _ = conn.Write([]byte(http2.ClientPreface))
	r.await("the log", func() bool { return strings.Contains(r.log.String(), "without TLS") })
}

func TestTheManualsConfigurationWorks(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile(filepath.Join(testenv.Root(t), "docs", "gateway.md"))
	if err != nil {
		t.Fatal(err)
	}
	_, config, _ := strings.Cut(string(page), "```yaml\n")
	config, _, _ = strings.Cut(config, "```")
	_, id := startRecorder(t)
	r := startAlone(t, []string{id})
	_, port, _ := net.SplitHostPort(r.Picker.Address)
	envoy, err := envoytest.StartWith(venv(t), "yaml", []byte(strings.NewReplacer("port_value: 10000", "port_value: 0", "9002", port).Replace(config)))
	if err != nil {
		t.Fatal(err)
	}
	defer envoy.Close()
	r.url = envoy.URLs["gateway"]
	if got := r.ok(chatPath, chat("Hi")); got.worker() != id || got.body != answer {
		t.Errorf("%q answered %s", got.worker(), got.body)
	}
}

// Package kubetest runs a real Kubernetes control plane for one test: etcd, the API server with
// RBAC, and on request the controllers and the scheduler. scripts/kubernetes-deps.sh installs them.
package kubetest

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// startLimit allows for a machine that is busy with other tests.
const startLimit = 3 * time.Minute

const serviceRange = "10.96.0.0/16"

// A Cluster is a control plane that ends with its test.
type Cluster struct {
	// Kubeconfig is the path of a file that gives every right, in the namespace "default".
	Kubeconfig string

	t          *testing.T
	dir, token string
	host, port string // Of the API server.
	etcd       string
	api        *process
	client     atomic.Pointer[http.Client]
}

// Start runs etcd and the API server on loopback. No controller runs, so objects stay as the test writes them.
func Start(t *testing.T) *Cluster { return start(t, "127.0.0.1") }

func start(t *testing.T, host string) *Cluster {
	t.Helper()
	c := &Cluster{t: t, dir: t.TempDir(), token: rand.Text(), host: host, port: testenv.Port(t), etcd: "http://127.0.0.1:" + testenv.Port(t)}
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		t.Fatal(err)
	}
	c.write("key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	c.write("tokens", c.token+",admin,admin,system:masters\n")
	c.Kubeconfig = c.kubeconfig("default", c.token)

	c.serve("etcd", "--data-dir", c.path("etcd"), "--listen-peer-urls", "http://127.0.0.1:"+testenv.Port(t),
		"--listen-client-urls", c.etcd, "--advertise-client-urls", c.etcd)
	c.StartAPI()
	// A pod needs its account, which only a controller would make.
	testenv.Await(t, "the default namespace", func() bool {
		return c.Call(http.MethodPost, "/api/v1/namespaces/default/serviceaccounts", `{"metadata":{"name":"default"}}`, nil) == nil
	})
	return c
}

// StopAPI kills the API server. What it has stored stays.
func (c *Cluster) StopAPI() { c.api.kill() }

// StartAPI starts the API server again, with the same address and certificate, and waits until it is ready.
func (c *Cluster) StartAPI() {
	c.t.Helper()
	c.api = c.serve("kube-apiserver", "--etcd-servers", c.etcd, "--bind-address", c.host, "--secure-port", c.port,
		"--advertise-address", c.host, "--endpoint-reconciler-type", "none", "--service-cluster-ip-range", serviceRange,
		"--cert-dir", c.dir, "--token-auth-file", c.path("tokens"), "--authorization-mode", "RBAC",
		"--service-account-issuer", "kubetest", "--service-account-key-file", c.path("key"), "--service-account-signing-key-file", c.path("key"))
	testenv.AwaitWithin(c.t, startLimit, "the API server", func() bool {
		if c.api.ended() {
			c.t.Fatalf("the API server ended:\n%s", c.api.tail())
		}
		roots := x509.NewCertPool()
		if text, _ := os.ReadFile(c.path("apiserver.crt")); !roots.AppendCertsFromPEM(text) {
			return false
		}
		client := &http.Client{Timeout: time.Minute, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}}
		if old := c.client.Swap(client); old != nil {
			old.CloseIdleConnections()
		}
		return c.Call(http.MethodGet, "/readyz", nil, nil) == nil
	})
}

// StartControllers adds the scheduler, and the controllers of workloads, Services and autoscaling.
func (c *Cluster) StartControllers() {
	shared := []string{"--kubeconfig", c.Kubeconfig, "--secure-port", "0", "--leader-elect=false"}
	c.serve("kube-scheduler", shared...)
	c.serve("kube-controller-manager", append(shared, "--root-ca-file", c.path("apiserver.crt"), "--horizontal-pod-autoscaler-sync-period", "2s",
		"--controllers", "deployment,replicaset,statefulset,endpointslice,horizontalpodautoscaling,garbagecollector,"+
			"serviceaccount,root-ca-cert-publisher,disruption,namespace,persistentvolume-binder")...)
}

// KubeconfigOf returns the path of a file that acts as a service account, which must exist, in its namespace.
func (c *Cluster) KubeconfigOf(namespace, account string) string {
	c.t.Helper()
	return c.kubeconfig(namespace, strings.TrimSpace(c.Kubectl("create", "token", account, "--namespace", namespace)))
}

func (c *Cluster) kubeconfig(namespace, token string) string {
	return c.write("kubeconfig-"+rand.Text(), fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test, namespace: %q}}]
clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
`, namespace, c.url(), c.path("apiserver.crt"), token))
}

// Define installs the definitions of other projects' kinds: inferencepools, httproutes, podmonitors,
// scaledobjects or triggerauthentications.
func (c *Cluster) Define(kinds ...string) {
	c.t.Helper()
	for _, kind := range kinds {
		file := testenv.Installed(c.t, "kubernetes", "definitions", kind+".yaml")
		c.Kubectl("create", "--filename", file)
		// kubectl wait fails, and does not wait, while a definition has no conditions.
		testenv.Await(c.t, kind, func() bool { return c.Command("kubectl", "get", kind).Run() == nil })
	}
}

func (c *Cluster) url() string { return "https://" + net.JoinHostPort(c.host, c.port) }

func (c *Cluster) path(elem ...string) string { return filepath.Join(c.dir, filepath.Join(elem...)) }

func (c *Cluster) write(name, text string) (path string) {
	if err := os.WriteFile(c.path(name), []byte(text), 0o600); err != nil {
		c.t.Fatal(err)
	}
	return c.path(name)
}

// serve runs one of the control plane's programs until the test ends.
func (c *Cluster) serve(name string, args ...string) *process {
	c.t.Helper()
	p, err := launch(exec.Command(program(c.t, name), args...), c.path(name+".log"))
	if err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(p.kill)
	return p
}

func program(t *testing.T, name string) string {
	return testenv.Installed(t, "kubernetes", "bin", name)
}

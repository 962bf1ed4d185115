package kubetest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// Call makes one request as the admin, from any goroutine. The body is JSON text or a value to encode,
// and that of a PATCH is a merge patch. The reply is decoded into a non-nil result.
func (c *Cluster) Call(method, path string, body, result any) error {
	var data []byte
	var err error
	if text, ok := body.(string); ok {
		data = []byte(text)
	} else if body != nil {
		if data, err = json.Marshal(body); err != nil {
			return err
		}
	}
	req, err := http.NewRequest(method, c.url()+path, bytes.NewReader(data))
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", "Bearer "+c.token)
	req.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		req.Header.Set("Content-Type", "application/merge-patch+json")
	}
	resp, err := c.client.Load().Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if data, err = io.ReadAll(resp.Body); err != nil {
		return err
	}
	if resp.StatusCode >= http.StatusMultipleChoices {
		return fmt.Errorf("%s %s: %s: %s", method, path, resp.Status, data)
	}
	if result == nil {
		return nil
	}
	return json.Unmarshal(data, result)
}

// Command prepares kubectl, helm or sh to act as the admin. It reads and writes none of the user's own settings.
func (c *Cluster) Command(name string, args ...string) *exec.Cmd {
	if name != "sh" {
		name = program(c.t, name)
	}
	cmd := exec.Command(name, args...)
	cmd.Env = []string{"KUBECONFIG=" + c.Kubeconfig, "HOME=" + c.dir, "PATH=" + filepath.Dir(program(c.t, "kubectl")) + ":" + os.Getenv("PATH")}
	return cmd
}

// Kubectl returns the output of a command that must succeed.
func (c *Cluster) Kubectl(args ...string) string {
	c.t.Helper()
	return c.output(c.Command("kubectl", args...))
}

// Helm returns the output of a command that must succeed.
func (c *Cluster) Helm(args ...string) string {
	c.t.Helper()
	return c.output(c.Command("helm", args...))
}

// Apply applies YAML or JSON text. Unknown fields and warnings fail the test.
func (c *Cluster) Apply(manifests string, args ...string) {
	c.t.Helper()
	cmd := c.Command("kubectl", append([]string{"apply", "--validate=strict", "--warnings-as-errors", "--filename", "-"}, args...)...)
	cmd.Stdin = strings.NewReader(manifests)
	c.output(cmd)
}

func (c *Cluster) output(cmd *exec.Cmd) string {
	c.t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		c.t.Fatalf("%s %q: %v\n%s%s", filepath.Base(cmd.Path), cmd.Args[1:], err, out, &stderr)
	}
	return string(out)
}

// SetPod does a kubelet's part by hand: it reports a pod as running at an address, which may be on loopback.
// A pod that names a node in its spec stays after `kubectl delete --wait=false`, until it is deleted with `--force`.
func (c *Cluster) SetPod(namespace, name, ip string, ready bool) {
	c.t.Helper()
	if err := c.report(namespace, name, ip, ready); err != nil {
		c.t.Fatal(err)
	}
}

func (c *Cluster) report(namespace, name, ip string, ready bool) error {
	status := map[bool]string{false: "False", true: "True"}[ready]
	return c.Call(http.MethodPatch, "/api/v1/namespaces/"+namespace+"/pods/"+name+"/status", fmt.Sprintf(
		`{"status":{"phase":"Running","podIP":%q,"podIPs":[{"ip":%[1]q}],"conditions":[{"type":"Ready","status":%q,"lastTransitionTime":%q}]}}`,
		ip, status, time.Now().UTC().Format(time.RFC3339)), nil)
}

package kubetest

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A sandbox is one pod's life on the node.
type sandbox struct {
	Pod
	node       *Node
	ip         string
	deleted    chan time.Duration // It gives the grace period.
	network    *process           // It keeps the network namespace.
	containers []*container       // Those that have begun: the sidecars, and then the rest.
}

func (s *sandbox) run() {
	if err := s.live(); err != nil && s.node.ctx.Err() == nil {
		s.node.t.Errorf("pod %s: %v", s.Metadata.Name, err)
	}
	for _, c := range s.containers {
		c.kill()
	}
	if s.network != nil {
		s.network.kill()
	}
	<-s.node.ctx.Done()
	if s.node.t.Failed() {
		for _, c := range s.containers {
			s.node.t.Logf("end of the output of %s in %s at %s:\n%s", c.Name, s.Metadata.Name, s.ip, c.tail())
		}
	}
}

func (s *sandbox) live() error {
	if err := errors.Join(s.connect(), s.fillVolumes()); err != nil {
		return err
	}
	all, sidecars := slices.Concat(s.Spec.InitContainers, s.Spec.Containers), len(s.Spec.InitContainers)
	for reported := -1; pause.For(s.node.ctx, lag/3); {
		select {
		case grace := <-s.deleted:
			return s.stop(grace)
		default:
		}
		// A sidecar must pass its startup probe before the next container begins.
		if next := len(s.containers); next < len(all) && (next == 0 || next > sidecars || s.containers[next-1].started.Load()) {
			c, err := s.begin(all[next])
			if err != nil {
				return fmt.Errorf("%s: %w", all[next].Name, err)
			}
			s.containers = append(s.containers, c)
		}
		ready := 0
		for _, c := range s.containers {
			if c.ended() {
				return fmt.Errorf("%s ended by itself, or failed a probe: %v\n%s", c.Name, c.cmd.ProcessState, c.tail())
			}
			if c.ready.Load() {
				ready++
			}
		}
		if ready != reported && s.node.report(s.Metadata.Namespace, s.Metadata.Name, s.ip, ready == len(all)) == nil {
			reported = ready
		}
	}
	return nil
}

// stop ends the main containers together, and then the sidecars from the last to the first.
func (s *sandbox) stop(grace time.Duration) error {
	deadline, sidecars := time.Now().Add(grace), min(len(s.Spec.InitContainers), len(s.containers))
	var mains sync.WaitGroup
	for _, c := range s.containers[sidecars:] {
		mains.Go(func() { c.stop(deadline) })
	}
	mains.Wait()
	for _, c := range slices.Backward(s.containers[:sidecars]) {
		c.stop(deadline)
	}
	// It fails if a test has forced the deletion.
	_ = s.node.Call(http.MethodDelete, s.api("pods", s.Metadata.Name), fmt.Sprintf(`{"gracePeriodSeconds":0,"preconditions":{"uid":%q}}`, s.Metadata.UID), nil)
	if !time.Now().Before(deadline) {
		return fmt.Errorf("it outlasted its grace period of %v", grace)
	}
	return nil
}

func (s *sandbox) connect() (err error) {
	if err := os.MkdirAll(s.path(), 0o700); err != nil {
		return err
	}
	s.network, err = launch(exec.Command("unshare", "--net", "--uts", "sh", "-ec", `hostname "$0"; echo ready; exec sleep infinity`, s.Metadata.Name), s.path("network.log"))
	if err != nil {
		return err
	}
	for string(s.network.tail()) != "ready\n" {
		if s.network.ended() || !pause.For(s.node.ctx, 10*time.Millisecond) {
			return fmt.Errorf("no network namespace: %s", s.network.tail())
		}
	}
	return shell(fmt.Sprintf(`ip link add name pod%d up master pods type veth peer name eth0 netns %[1]d
		nsenter --net --target %[1]d sh -ec 'ip link set lo up; ip link set eth0 up; ip address add %s/16 dev eth0; ip route add default via %s'`,
		s.network.cmd.Process.Pid, s.ip, nodeIP))
}

func (s *sandbox) fillVolumes() error {
	for _, v := range s.Spec.Volumes {
		files, err := s.files(v)
		err = errors.Join(err, os.MkdirAll(s.path("volumes", v.Name), 0o700))
		for name, data := range files {
			err = errors.Join(err, os.WriteFile(s.path("volumes", v.Name, name), data, 0o600))
		}
		if err != nil {
			return fmt.Errorf("volume %s: %w", v.Name, err)
		}
	}
	return nil
}

func (s *sandbox) files(v volume) (map[string][]byte, error) {
	files := map[string][]byte{}
	switch {
	case v.Secret != nil:
		all, err := s.node.secret(s.Metadata.Namespace, v.Secret.SecretName)
		if err != nil || v.Secret.Items == nil {
			return all, err
		}
		for _, item := range v.Secret.Items {
			if files[item.Path] = all[item.Key]; all[item.Key] == nil {
				return nil, fmt.Errorf("the secret has no %s", item.Key)
			}
		}
	case v.ConfigMap != nil:
		var config struct{ Data map[string]string }
		if err := s.node.Call(http.MethodGet, s.api("configmaps", v.ConfigMap.Name), nil, &config); err != nil {
			return nil, err
		}
		for name, text := range config.Data {
			files[name] = []byte(text)
		}
	case v.Projected != nil:
		var reply struct{ Status struct{ Token string } }
		authority, err := os.ReadFile(s.node.path("apiserver.crt"))
		err = errors.Join(err, s.node.Call(http.MethodPost, s.api("serviceaccounts", s.Spec.ServiceAccountName)+"/token", `{"spec":{}}`, &reply))
		return map[string][]byte{"token": []byte(reply.Status.Token), "ca.crt": authority, "namespace": []byte(s.Metadata.Namespace)}, err
	}
	return files, nil
}

func (s *sandbox) api(kind, name string) string {
	return "/api/v1/namespaces/" + s.Metadata.Namespace + "/" + kind + "/" + name
}

func (s *sandbox) path(elem ...string) string {
	return s.node.path("pods", s.Metadata.UID, filepath.Join(elem...))
}

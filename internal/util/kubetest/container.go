package kubetest

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A container is a process in a sandbox.
type container struct {
	Container
	*process
	pod                      *sandbox
	started, ready, stopping atomic.Bool
}

func (s *sandbox) begin(spec Container) (*container, error) {
	env, err := s.environment(spec)
	if err != nil {
		return nil, err
	}
	words := slices.Concat(spec.Command, spec.Args)
	for i := range words {
		words[i] = expand(words[i], env)
	}
	binary, args, err := s.node.images.command(spec.Image, words)
	if err != nil {
		return nil, err
	}
	mounts, err := s.layRoot(spec, binary)
	if err != nil {
		return nil, err
	}
	chroot, err := exec.LookPath("chroot")
	if err != nil {
		return nil, err
	}
	line := []string{"--net", "--uts", "--target", strconv.Itoa(s.network.cmd.Process.Pid), "unshare", "--mount", "sh", "-ec", mounts + `exec env -i "$@"`, "sh"}
	for name, value := range env {
		line = append(line, name+"="+value)
	}
	c := &container{Container: spec, pod: s}
	c.process, err = launch(exec.Command("nsenter", slices.Concat(line, []string{chroot, s.path("roots", spec.Name), "/program"}, args)...), s.path(spec.Name+".log"))
	if err != nil {
		return nil, err
	}
	s.node.tasks.Go(c.watch)
	return c, nil
}

// layRoot makes the container's root, and returns a script that mounts its parts.
func (s *sandbox) layRoot(spec Container, binary string) (script string, err error) {
	root := s.path("roots", spec.Name)
	for _, dir := range []string{"etc", "proc", "dev"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(root, dir), 0o700))
	}
	hosts, hostsErr := s.node.hosts(s.Metadata.Namespace)
	err = errors.Join(err, hostsErr, os.WriteFile(root+"/etc/hosts", hosts, 0o600), os.WriteFile(root+"/program", nil, 0o600))
	bind := func(from, to string, readOnly bool) {
		script += fmt.Sprintf("mount --rbind '%s' '%s'\n", from, root+to)
		if readOnly {
			script += fmt.Sprintf("mount -o remount,bind,ro '%s'\n", root+to)
		}
	}
	bind(root, "", spec.SecurityContext.ReadOnlyRootFilesystem)
	bind(binary, "/program", false)
	bind("/proc", "/proc", false)
	for _, mount := range spec.VolumeMounts {
		err = errors.Join(err, os.MkdirAll(root+mount.MountPath, 0o700))
		bind(s.path("volumes", mount.Name), mount.MountPath, mount.ReadOnly)
	}
	return script, err
}

func (s *sandbox) environment(spec Container) (map[string]string, error) {
	env := map[string]string{"HOME": "/var/lib/stoker", "KUBERNETES_SERVICE_HOST": s.node.host, "KUBERNETES_SERVICE_PORT": s.node.port}
	fields := map[string]string{"metadata.name": s.Metadata.Name, "metadata.namespace": s.Metadata.Namespace, "status.podIP": s.ip}
	for _, v := range spec.Env {
		switch field, ref := v.ValueFrom.FieldRef, v.ValueFrom.SecretKeyRef; {
		case field != nil:
			env[v.Name] = fields[field.FieldPath]
		case ref != nil:
			secret, err := s.node.secret(s.Metadata.Namespace, ref.Name)
			if value, ok := secret[ref.Key]; ok {
				env[v.Name] = string(value)
			} else if !ref.Optional {
				return nil, errors.Join(fmt.Errorf("the secret %s has no %s", ref.Name, ref.Key), err)
			}
		default:
			env[v.Name] = expand(v.Value, env)
		}
	}
	return env, nil
}

var reference = regexp.MustCompile(`\$\(\w+\)`)

func expand(text string, env map[string]string) string {
	return reference.ReplaceAllStringFunc(text, func(match string) string {
		if value, ok := env[match[2:len(match)-1]]; ok {
			return value
		}
		return match
	})
}

// watch runs the probes for as long as the process does.
func (c *container) watch() {
	survive := func(ok bool) {
		if !ok && !c.stopping.Load() {
			c.kill()
		}
	}
	c.poll(c.StartupProbe, func(ok bool) (again bool) { survive(ok); return false })
	c.started.Store(true)
	c.pod.node.tasks.Go(func() { c.poll(c.LivenessProbe, func(ok bool) bool { survive(ok); return ok }) })
	c.poll(c.ReadinessProbe, func(ok bool) bool { c.ready.Store(ok); return true })
}

// poll reports each success of a probe, and each failure from its threshold on. No probe is one success.
func (c *container) poll(p *probe, verdict func(ok bool) (again bool)) {
	if p == nil {
		verdict(true)
		return
	}
	client := http.Client{Timeout: time.Duration(p.TimeoutSeconds) * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	for failures := 0; !c.ended(); {
		failures++
		if resp, err := client.Get(fmt.Sprintf("http://%s:%d%s", c.pod.ip, c.Port(p.HTTPGet.Port), p.HTTPGet.Path)); err == nil {
			resp.Body.Close()
			if resp.StatusCode < http.StatusBadRequest {
				failures = 0
			}
		}
		if (failures == 0 || failures >= p.FailureThreshold) && !verdict(failures == 0) {
			return
		}
		if !pause.For(c.pod.node.ctx, time.Duration(p.PeriodSeconds)*time.Second) {
			return
		}
	}
}

func (c *container) stop(deadline time.Time) {
	c.stopping.Store(true)
	ctx, cancel := context.WithDeadline(c.pod.node.ctx, deadline)
	defer cancel()
	pause.For(ctx, time.Duration(c.Lifecycle.PreStop.Sleep.Seconds)*time.Second)
	_ = c.cmd.Process.Signal(syscall.SIGTERM)
	select {
	case <-c.exited:
	case <-ctx.Done():
		c.kill()
	}
}

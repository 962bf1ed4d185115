package kube

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stoker-llm/stoker/internal/fleet/health"
)

// A Problem keeps pods from being found or used. No two at one time have the same Cure.
type Problem struct {
	Kind string
	// Text and Cure are a sentence each.
	Text, Cure string
}

// The kinds of Problem, which are also those of findings.
const (
	Unreachable = "kube_unreachable"
	Forbidden   = "kube_forbidden"
	NoPool      = "no_pool"
	NoPods      = "no_pods"
	PodUnusable = "pod_unusable"
)

// note adds a problem, unless one with its cure is there already. So the first pod stands for all that are like it.
func (s *survey) note(p Problem) {
	if !slices.ContainsFunc(s.problems, func(other Problem) bool { return other.Cure == p.Cure }) {
		s.problems = append(s.problems, p)
	}
}

// fail notes a problem because of which the last good list stands.
func (s *survey) fail(p Problem) {
	s.failing = 1
	s.note(p)
}

// checkWorkers notes why a ready pod has no worker that answers, if the cause is likely to be a setting.
func (s *survey) checkWorkers(r *record) {
	if r.ready.IsZero() || r.deleting {
		return
	}
	if s.leftToAgent(r) && !r.agentSeen && s.now.After(r.agentDue) {
		s.note(Problem{
			PodUnusable, fmt.Sprintf("The pod %s is ready and runs an agent, but no agent has registered a worker at its address.", r.name),
			"Give the agent the router's --bus and --bus-fleet, and advertise= with the pod's address.",
		})
	}
	for _, worker := range r.workers {
		port := int(addressOf(worker).Port())
		if !worker.InPod() || slices.Contains(r.declared, port) && !s.pool.h2c {
			continue
		}
		switch status := worker.Status(); {
		case status.State != health.Starting || status.Problem == "":
		case s.pool.h2c:
			s.note(Problem{
				PodUnusable, fmt.Sprintf("The InferencePool %s has the appProtocol kubernetes.io/h2c, and its pod %s does not answer HTTP/1.1, which is all that Stoker speaks to engines.", s.config.Pool, r.name),
				"Have the engines serve OpenAI's API over HTTP/1.1, and set the pool's appProtocol to http.",
			})
		default:
			s.note(Problem{
				PodUnusable, fmt.Sprintf("The pod %s is ready, but no engine answers on its port %d, and it declares %s.", r.name, port, portList(r.declared)),
				"Give the engines' port as --kube-port or in the pool's targetPorts, and select only pods that run an engine.",
			})
		}
	}
}

func portList(ports []int) string {
	if len(ports) == 0 {
		return "no port"
	}
	return fmt.Sprintf("%.200s", strings.ReplaceAll(strings.Trim(fmt.Sprint(ports), "[]"), " ", ", "))
}

func (w *Watcher) unread(resource schema.GroupVersionResource, err error) Problem {
	if failed, ok := errors.AsType[*url.Error](err); ok { // Its query is long, and says nothing.
		err = failed.Err
	}
	switch {
	case apierrors.IsForbidden(err):
		return Problem{
			Forbidden, fmt.Sprintf("The router lacks a right, so it cannot follow its pods (%.400v).", err),
			fmt.Sprintf("Give the router's account a Role in the namespace %s with list and watch on %s.", w.namespace, resource.GroupResource()),
		}
	case apierrors.IsUnauthorized(err):
		return Problem{
			Forbidden, "The Kubernetes API server does not accept the router's credentials, so the last list of pods stays.",
			"Renew the kubeconfig, or mount the token of a service account that exists.",
		}
	}
	return Problem{
		Unreachable, fmt.Sprintf("The Kubernetes API cannot be read, so the last list of pods stays (%.400v).", err),
		"Check the API server, its address in the kubeconfig, and any network policy on the router's way there.",
	}
}

func (w *Watcher) poolUnread(err error) Problem {
	if !apierrors.IsNotFound(err) {
		return w.unread(poolResource, err)
	}
	return Problem{
		NoPool, fmt.Sprintf("The cluster has no definition of InferencePool in %s, so the pool %s cannot be read.", poolResource.GroupVersion(), w.config.Pool),
		"Install the definitions of the Gateway API Inference Extension, 1.0 or later, or use --kube-selector.",
	}
}

func (w *Watcher) noPool(exists bool) Problem {
	text := "There is no InferencePool %s in the namespace %s"
	if exists {
		text = "The InferencePool %s in the namespace %s lacks matchLabels or targetPorts"
	}
	if w.wanted != nil {
		text += ", so its last selector and ports stay"
	}
	return Problem{NoPool, fmt.Sprintf(text+".", w.config.Pool, w.namespace), "Create the pool, or correct --inference-pool or --kube-namespace."}
}

func (w *Watcher) noPods() Problem {
	return Problem{
		NoPods, fmt.Sprintf("No pod in the namespace %s matches the selector %.300q.", w.namespace, w.pool.selector),
		fmt.Sprintf("Start the engines, or compare the selector with `kubectl get pods --show-labels -n %s` and check --kube-namespace.", w.namespace),
	}
}

func noPort(r *record) Problem {
	return Problem{
		PodUnusable, fmt.Sprintf("The pod %s is left out, since it declares the ports %s and none is named http or is %d.", r.name, portList(r.declared), usualPort),
		"Give the engines' port as --kube-port, or name it http.",
	}
}

func (w *Watcher) selectsRouters(r *record) Problem {
	return Problem{
		PodUnusable, fmt.Sprintf("The selector %.300q matches routers, such as the pod %s, which are left out.", w.pool.selector, r.name),
		"Select a label that only the engines have.",
	}
}

func badRole(r *record) Problem {
	return Problem{
		PodUnusable, fmt.Sprintf("The pod %s has the label %s=%s, which is no role and is passed over.", r.name, roleLabel, r.ownRole),
		"Set the label to prefill, decode or both.",
	}
}

func (w *Watcher) cannotPatch(err error) Problem {
	return Problem{
		Forbidden, fmt.Sprintf("The router may not set pods' deletion costs, so Kubernetes may remove a pod with a useful cache (%.400v).", err),
		fmt.Sprintf("Give the router's account patch on pods in the namespace %s, or leave out --kube-deletion-cost.", w.namespace),
	}
}

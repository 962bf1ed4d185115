package kube

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var podResource = schema.GroupVersionResource{Version: "v1", Resource: "pods"}

// The labels and annotations that are read.
const (
	roleLabel     = "stoker/role"
	llmdRoleLabel = "llm-d.ai/role"
	// A LeaderWorkerSet runs each engine on a group of pods, whose leader has the index 0.
	groupSetLabel, groupIndexLabel = "leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/worker-index"

	activePortsAnnotation     = "inference.networking.k8s.io/active-ports"
	llmdActivePortsAnnotation = "llm-d.ai/active-ports"
	costAnnotation            = "controller.kubernetes.io/pod-deletion-cost"
)

// crashLoop is how many restarts of one container show that a pod which has never been ready will not be.
// An engine may run for minutes before each crash, and the kubelet names the loop only between them.
const crashLoop = 3

// stuckReasons are those of a waiting container that time alone is unlikely to mend.
var stuckReasons = []string{
	"CrashLoopBackOff", "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName",
	"CreateContainerConfigError", "CreateContainerError", "RunContainerError",
}

// A pod is what is kept of one version of a pod. It never changes.
type pod struct {
	name, uid, version, workload string
	created                      time.Time
	ready                        time.Time // Since when it has been, or zero if it is not now.
	deleting, ended              bool
	stuck                        string
	restarts                     int // Of the container that has had the most.

	addresses   []netip.Addr // The primary one first.
	hostNetwork bool
	declared    []int // Its ports.
	httpPort    int   // The first with that name, or 0.
	activePorts []int // Nil if all are.

	ownRole, llmdRole, cost     string
	stateful, follows, hasAgent bool
}

type (
	podFields struct {
		Spec struct {
			InitContainers, Containers []container
			HostNetwork                bool
		}
		Status struct {
			Phase, PodIP string
			PodIPs       []struct{ IP string }
			Conditions   []struct {
				Type, Status, Reason string
				LastTransitionTime   metav1.Time
			}
			InitContainerStatuses, ContainerStatuses []struct {
				RestartCount int
				State        struct{ Waiting struct{ Reason string } }
			}
		}
	}
	container struct {
		RestartPolicy string
		Command, Args []string
		Env           []struct{ Name string }
		Ports         []struct {
			Name, Protocol string
			ContainerPort  int
		}
	}
)

func readPod(object *unstructured.Unstructured) (*pod, error) {
	var fields podFields
	if err := decode(object, &fields); err != nil {
		return nil, err
	}
	labels, annotations := object.GetLabels(), object.GetAnnotations()
	p := &pod{
		name: object.GetName(), uid: string(object.GetUID()), version: object.GetResourceVersion(),
		created: object.GetCreationTimestamp().Time, deleting: object.GetDeletionTimestamp() != nil,
		ownRole: labels[roleLabel], llmdRole: labels[llmdRoleLabel], follows: cmp.Or(labels[groupIndexLabel], "0") != "0",
		cost: annotations[costAnnotation], activePorts: activePorts(annotations), hostNetwork: fields.Spec.HostNetwork,
	}
	p.workload = p.name
	if owner := metav1.GetControllerOf(object); owner != nil {
		p.stateful = owner.Kind == "StatefulSet"
		p.workload = cmp.Or(labels[groupSetLabel], strings.TrimSuffix(owner.Name, "-"+labels["pod-template-hash"]))
	}
	sidecars := slices.DeleteFunc(fields.Spec.InitContainers, func(c container) bool { return c.RestartPolicy != "Always" })
	for _, c := range slices.Concat(fields.Spec.Containers, sidecars) {
		p.readContainer(c)
	}
	p.readStatus(&fields)
	return p, nil
}

func (p *pod) readContainer(c container) {
	for _, port := range c.Ports {
		if cmp.Or(port.Protocol, "TCP") != "TCP" || port.ContainerPort < 1 || port.ContainerPort > maxPort {
			continue
		}
		p.declared = append(p.declared, port.ContainerPort)
		if port.Name == "http" {
			p.httpPort = cmp.Or(p.httpPort, port.ContainerPort)
		}
	}
	words := slices.Concat(c.Command, c.Args)
	hasWorker := slices.Contains(c.Env, struct{ Name string }{"STOKER_WORKER"}) ||
		slices.ContainsFunc(words, func(word string) bool { return word == "--worker" || strings.HasPrefix(word, "--worker=") })
	p.hasAgent = p.hasAgent || hasWorker && slices.Contains(words, "agent")
}

func (p *pod) readStatus(fields *podFields) {
	status := &fields.Status
	p.ended = status.Phase == "Succeeded" || status.Phase == "Failed" // It still shows its address, which another may have.
	addresses := []string{status.PodIP}
	for _, other := range status.PodIPs {
		addresses = append(addresses, other.IP)
	}
	for _, text := range slices.Compact(addresses) {
		if address, err := netip.ParseAddr(text); err == nil && address.Zone() == "" {
			p.addresses = append(p.addresses, address)
		}
	}
	for _, c := range status.Conditions {
		switch {
		case c.Type == "Ready" && c.Status == "True" && len(p.addresses) > 0:
			p.ready = cmp.Or(c.LastTransitionTime.Time, time.Now())
		case c.Type == "PodScheduled" && c.Status == "False" && c.Reason == "Unschedulable":
			p.stuck = c.Reason
		}
	}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		p.restarts = max(p.restarts, c.RestartCount)
		if slices.Contains(stuckReasons, c.State.Waiting.Reason) {
			p.stuck = c.State.Waiting.Reason
		}
	}
}

// activePorts returns nil if neither annotation is there. Like llm-d, it passes over what is no number.
func activePorts(annotations map[string]string) []int {
	for _, key := range []string{llmdActivePortsAnnotation, activePortsAnnotation} {
		if list, given := annotations[key]; given {
			ports := []int{}
			for text := range strings.SplitSeq(list, ",") {
				if port, err := strconv.Atoi(strings.TrimSpace(text)); err == nil && len(ports) < maxPoolPorts {
					ports = append(ports, port)
				}
			}
			return ports
		}
	}
	return nil
}

package kube

import (
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var poolResource = schema.GroupVersionResource{Group: "inference.networking.k8s.io", Version: "v1", Resource: "inferencepools"}

// maxPoolPorts bounds a list of ports. An InferencePool has at most eight today.
const maxPoolPorts = 128

// A pool says which pods are engines, and on which ports. It is an InferencePool, or what the flags say.
type pool struct {
	selector string
	ports    []int // If there are none, each pod's own is used.
	h2c      bool
}

func readPool(object *unstructured.Unstructured) (*pool, error) {
	var fields struct {
		Spec struct {
			Selector    struct{ MatchLabels map[string]string }
			TargetPorts []struct{ Number int }
			AppProtocol string
		}
	}
	if err := decode(object, &fields); err != nil {
		return nil, err
	}
	spec := &fields.Spec
	p := &pool{selector: labels.Set(spec.Selector.MatchLabels).String(), h2c: spec.AppProtocol == "kubernetes.io/h2c"}
	for _, port := range spec.TargetPorts[:min(len(spec.TargetPorts), maxPoolPorts)] {
		p.ports = append(p.ports, port.Number)
	}
	return p, nil
}

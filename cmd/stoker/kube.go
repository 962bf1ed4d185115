package main

import (
	"k8s.io/klog/v2"

	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/server"
)

type kubeFlags struct {
	KubeSelector     string `placeholder:"LABELS" help:"Make workers of the Kubernetes pods with these labels, such as app=vllm. Outside a cluster, the kubeconfig is found as kubectl finds it."`
	KubePort         int    `placeholder:"N" help:"Port of the engines in those pods. The default is a pod's port named http, or else 8000 if it declares that or none, or else its only one."`
	InferencePool    string `placeholder:"NAME" help:"Take the pods' labels and ports from this InferencePool, and follow its changes."`
	KubeNamespace    string `placeholder:"NAME" help:"Namespace of the pods and the pool. The default is the router's own, or the kubeconfig's."`
	KubeOverrides    string `placeholder:"OVERRIDES" help:"Overrides of a worker's SPEC for every pod, such as events=5557,replay=5657. Put https first if the engines use TLS."`
	KubeDeletionCost bool   `help:"Lower the deletion cost of the pods whose caches are worth least, so that a Deployment removes those first. It needs the right to patch pods."`
}

func (c *kubeFlags) apply(config *server.Config) error {
	config.Kube = kube.Config{
		Selector: c.KubeSelector, Port: c.KubePort, Pool: c.InferencePool, Namespace: c.KubeNamespace, Overrides: c.KubeOverrides, DeletionCost: c.KubeDeletionCost,
	}
	if config.Kube.Enabled() { // Parts of the client write to this logger of the whole process.
		klog.SetLogger(kube.ClientLog(config.Log))
	}
	return config.Kube.Check()
}

package kube

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/stoker-llm/stoker/internal/engine"
)

// Config says which pods are workers.
type Config struct {
	// Selector is a label selector, and Pool the name of an InferencePool. One is empty.
	Selector, Pool string
	// Port goes with Selector. If it is 0, each pod's is chosen from those that it declares.
	Port int
	// Namespace is the kubeconfig's or the router's own by default.
	Namespace string
	// Overrides are those of a worker's spec, for every pod. They may start with "https".
	Overrides string
	// DeletionCost lets MarkLeaving patch pods.
	DeletionCost bool
	// Kubeconfig is a file to use in place of those that kubectl would.
	Kubeconfig string
}

// Enabled reports whether any pods are selected.
func (c Config) Enabled() bool { return c.Selector != "" || c.Pool != "" }

// Check returns an error, in terms of flags, if the settings cannot work on any cluster.
func (c Config) Check() error {
	selector, err := labels.Parse(c.Selector)
	switch {
	case c == Config{}:
		return nil
	case !c.Enabled():
		return errors.New("the other --kube- flags need --kube-selector or --inference-pool")
	case c.Selector != "" && c.Pool != "":
		return errors.New("give --kube-selector or --inference-pool, not both")
	case err != nil:
		return fmt.Errorf("--kube-selector %.200q is not a label selector; write it as for kubectl -l, such as app=vllm,track!=canary", c.Selector)
	case c.Selector != "" && selector.Empty():
		return errors.New("--kube-selector names no label; give one such as app=vllm")
	case c.Pool != "" && validation.IsDNS1123Subdomain(c.Pool) != nil:
		return fmt.Errorf("--inference-pool %.200q is not a name; give its namespace with --kube-namespace", c.Pool)
	case c.Namespace != "" && validation.IsDNS1123Label(c.Namespace) != nil:
		return fmt.Errorf("--kube-namespace %.200q is not the name of one namespace", c.Namespace)
	case c.Port < 0 || c.Port > maxPort:
		return fmt.Errorf("--kube-port must be from 1 to %d", maxPort)
	case c.Port != 0 && c.Pool != "":
		return errors.New("--kube-port cannot go with --inference-pool, whose targetPorts name the ports")
	}
	_, err = parsePattern(c.Overrides)
	return err
}

// ownHost starts a socket's address that was written as a port, and so is on the worker's own host.
const ownHost = "tcp://*:"

// parsePattern returns the spec from which those of pods are made.
func parsePattern(overrides string) (engine.Spec, error) {
	base := "http://pod"
	if first, rest, _ := strings.Cut(overrides, ","); first == "https" {
		base, overrides = "https://pod", rest
	}
	plain, _ := engine.ParseSpec(base)
	spec, err := engine.ParseSpec(base + "," + overrides)
	isPort := func(socket string) bool {
		return socket == "" || socket == engine.Off || strings.HasPrefix(socket, ownHost)
	}
	switch {
	case err != nil && slices.ContainsFunc(strings.Split(overrides, ","), func(part string) bool { return !strings.Contains(part, "=") }):
		err = errors.New("want KEY=VALUE between commas, such as events=5557,replay=5657")
	case err != nil:
		err = errors.Unwrap(err) // The outer one names a worker.
	case spec.Authorization() != "":
		err = errors.New("give the engines' key with --engine-api-key")
	case spec.ID != plain.ID || spec.Advertise != plain.Advertise || spec.Hosts != "" || spec.Store != "":
		err = errors.New("id=, advertise=, hosts= and store= are each right for only one pod; run an agent in it to give them")
	case !isPort(spec.Events) || !isPort(spec.Replay):
		err = errors.New("write events= and replay= as a port, such as events=5557, which is then used at each pod")
	default:
		return spec, nil
	}
	return engine.Spec{}, fmt.Errorf("--kube-overrides: %w", err)
}

// ClientLog returns a logger for the Kubernetes client. It logs only for debugging, as the client repeats at every try what a Problem says once.
func ClientLog(log *slog.Logger) logr.Logger {
	return funcr.New(func(_, message string) { log.Debug("the Kubernetes client says", "message", message) }, funcr.Options{})
}

// connect finds the cluster as kubectl does, and sends it nothing yet.
func (c Config) connect() (client dynamic.Interface, namespace string, err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = c.Kubeconfig, nil // Those would write to the home folder.
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{})
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", fmt.Errorf("no Kubernetes cluster: no kubeconfig in %s names one, and this is not a pod with its service account's token mounted",
			strings.Join(rules.GetLoadingPrecedence(), " or "))
	}
	if err == nil {
		config.UserAgent, config.QPS, config.Burst = "stoker", 20, 50
		client, err = dynamic.NewForConfig(config)
	}
	if err == nil {
		namespace, _, err = loader.Namespace()
	}
	if err != nil {
		return nil, "", fmt.Errorf("kubeconfig: %w", err)
	}
	return client, cmp.Or(c.Namespace, namespace), nil
}

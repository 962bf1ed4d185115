package kubetest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A scaledObject has one trigger, of the type metrics-api.
type scaledObject struct {
	Metadata Meta
	Spec     struct {
		ScaleTargetRef                                                    struct{ Name string }
		MinReplicaCount, MaxReplicaCount, PollingInterval, CooldownPeriod int
		Advanced                                                          struct {
			HorizontalPodAutoscalerConfig struct{ Behavior json.RawMessage }
		}
		Triggers [1]struct {
			Type, MetricType  string
			Metadata          struct{ URL, ValueLocation, TargetValue, AuthMode string }
			AuthenticationRef struct{ Name string }
		}
	}
}

// kedaStandIn is NOT KEDA. It does what KEDA 2.21's source says of a metrics-api trigger.
type kedaStandIn struct {
	*Node
	services *http.Client
	seen     map[string]*polled
}

type polled struct{ next, active time.Time }

// StartKEDAStandIn installs KEDA's real definitions, and acts on ScaledObjects in its place. It gives
// each a real HPA and serves that its metric, and itself moves the Deployment between zero and one.
func (n *Node) StartKEDAStandIn() {
	n.t.Helper()
	n.Define("scaledobjects", "triggerauthentications")
	k := &kedaStandIn{n, n.Client(), map[string]*polled{}}
	k.services.Transport.(*http.Transport).DisableKeepAlives = true // So that every router is asked.

	const group = "/apis/external.metrics.k8s.io/v1beta1"
	routes := http.NewServeMux()
	routes.HandleFunc(group, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"external.metrics.k8s.io/v1beta1",
			"resources":[{"name":"externalmetrics","namespaced":true,"kind":"ExternalMetricValueList","verbs":["get"]}]}`)
	})
	routes.HandleFunc(group+"/namespaces/{namespace}/{name}", k.serveMetric)
	server := httptest.NewTLSServer(routes)
	n.t.Cleanup(server.Close)
	n.must(http.MethodPost, "/api/v1/namespaces/kube-system/services", `{"metadata":{"name":"keda"},"spec":{"type":"ExternalName","externalName":"127.0.0.1"}}`)
	n.must(http.MethodPost, "/apis/apiregistration.k8s.io/v1/apiservices", fmt.Sprintf(`{"metadata":{"name":"v1beta1.external.metrics.k8s.io"},
		"spec":{"group":"external.metrics.k8s.io","version":"v1beta1","groupPriorityMinimum":100,"versionPriority":100,"insecureSkipTLSVerify":true,
		"service":{"namespace":"kube-system","name":"keda","port":%d}}}`, server.Listener.Addr().(*net.TCPAddr).Port))
	testenv.Await(n.t, "the metrics API", func() bool { return n.Call(http.MethodGet, group, nil, nil) == nil })
	n.repeat(k.step)
}

func (k *kedaStandIn) serveMetric(w http.ResponseWriter, r *http.Request) {
	var object scaledObject
	var value float64
	err := k.Call(http.MethodGet, "/apis/keda.sh/v1alpha1/namespaces/"+r.PathValue("namespace")+"/scaledobjects/"+r.PathValue("name"), nil, &object)
	if err == nil {
		value, err = k.read(object)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"kind":"ExternalMetricValueList","apiVersion":"external.metrics.k8s.io/v1beta1","items":[{"metricName":%q,"timestamp":%q,"value":"%v"}]}`,
		object.Metadata.Name, time.Now().UTC().Format(time.RFC3339), value)
}

func (k *kedaStandIn) step() error {
	objects, err := List[scaledObject](k.Cluster, "/apis/keda.sh/v1alpha1/scaledobjects")
	for _, object := range objects {
		if k.seen[object.Metadata.UID] == nil {
			if err := k.addHPA(object); err != nil {
				return err
			}
			k.seen[object.Metadata.UID] = &polled{}
		}
		if state := k.seen[object.Metadata.UID]; object.Spec.MinReplicaCount == 0 && time.Now().After(state.next) {
			state.next = time.Now().Add(time.Duration(cmp.Or(object.Spec.PollingInterval, 30)) * time.Second)
			err = errors.Join(err, k.activate(object, state))
		}
	}
	return err
}

func (k *kedaStandIn) addHPA(o scaledObject) error {
	behavior, _ := json.Marshal(o.Spec.Advanced.HorizontalPodAutoscalerConfig.Behavior)
	return k.Call(http.MethodPost, "/apis/autoscaling/v2/namespaces/"+o.Metadata.Namespace+"/horizontalpodautoscalers", fmt.Sprintf(
		`{"metadata":{"name":"keda-hpa-%s"},"spec":{"scaleTargetRef":{"apiVersion":"apps/v1","kind":"Deployment","name":%q},"minReplicas":%d,"maxReplicas":%d,
		"behavior":%s,"metrics":[{"type":"External","external":{"metric":{"name":%[1]q},"target":{"type":%[6]q,"averageValue":%q}}}]}}`,
		o.Metadata.Name, o.Spec.ScaleTargetRef.Name, max(o.Spec.MinReplicaCount, 1), o.Spec.MaxReplicaCount,
		behavior, o.Spec.Triggers[0].MetricType, o.Spec.Triggers[0].Metadata.TargetValue), nil)
}

// activate leaves the Deployment alone while the signal cannot be read.
func (k *kedaStandIn) activate(o scaledObject, state *polled) error {
	var scale struct{ Spec struct{ Replicas int } }
	path := "/apis/apps/v1/namespaces/" + o.Metadata.Namespace + "/deployments/" + o.Spec.ScaleTargetRef.Name + "/scale"
	value, err := k.read(o)
	if err = errors.Join(err, k.Call(http.MethodGet, path, nil, &scale)); err != nil {
		return err
	}
	switch {
	case value > 0:
		state.active = time.Now()
		if scale.Spec.Replicas == 0 {
			return k.Call(http.MethodPatch, path, `{"spec":{"replicas":1}}`, nil)
		}
	case scale.Spec.Replicas > 0 && time.Since(state.active) > time.Duration(cmp.Or(o.Spec.CooldownPeriod, 300))*time.Second:
		return k.Call(http.MethodPatch, path, `{"spec":{"replicas":0}}`, nil)
	}
	return nil
}

func (k *kedaStandIn) read(o scaledObject) (float64, error) {
	trigger := o.Spec.Triggers[0]
	if trigger.Type != "metrics-api" || trigger.Metadata.AuthMode != "bearer" {
		return 0, fmt.Errorf("the stand-in for KEDA does not know the trigger %+v", trigger)
	}
	token, err := k.token(o.Metadata.Namespace, trigger.AuthenticationRef.Name)
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(k.ctx, 3*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, trigger.Metadata.URL, nil)
	if err != nil {
		return 0, err
	}
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := k.services.Do(req)
	if err != nil {
		return 0, errors.New("the stand-in for KEDA cannot reach " + trigger.Metadata.URL)
	}
	defer resp.Body.Close()
	var reply map[string]any
	err = json.NewDecoder(resp.Body).Decode(&reply)
	value, ok := reply[trigger.Metadata.ValueLocation].(float64)
	if resp.StatusCode != http.StatusOK || !ok {
		return 0, errors.Join(fmt.Errorf("the stand-in for KEDA got %s: %v", resp.Status, reply), err)
	}
	return value, nil
}

func (k *kedaStandIn) token(namespace, name string) (string, error) {
	var authentication struct {
		Spec struct {
			SecretTargetRef []struct{ Parameter, Name, Key string }
		}
	}
	err := k.Call(http.MethodGet, "/apis/keda.sh/v1alpha1/namespaces/"+namespace+"/triggerauthentications/"+name, nil, &authentication)
	for _, ref := range authentication.Spec.SecretTargetRef {
		if ref.Parameter == "token" {
			secret, err := k.secret(namespace, ref.Name)
			return string(secret[ref.Key]), err
		}
	}
	return "", errors.Join(fmt.Errorf("the TriggerAuthentication %s has no token", name), err)
}

package kubetest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
)

// services has the ready endpoints behind each address that the node listens at.
type services struct {
	mu       sync.Mutex
	backends map[string][]string
}

type service struct {
	Metadata Meta
	Spec     struct {
		ClusterIP string
		Ports     []servicePort
	}
}

type servicePort struct {
	Name string
	Port int
}

type endpointSlice struct {
	Metadata  Meta
	Ports     []servicePort
	Endpoints []struct {
		Addresses  []string
		Conditions struct{ Ready bool }
	}
}

// routeServices follows the real controller's EndpointSlices.
func (n *Node) routeServices() error {
	all, err := List[service](n.Cluster, "/api/v1/services")
	endpoints, endpointsErr := List[endpointSlice](n.Cluster, "/apis/discovery.k8s.io/v1/endpointslices")
	if err = errors.Join(err, endpointsErr); err != nil {
		return err
	}
	n.services.mu.Lock()
	defer n.services.mu.Unlock()
	for _, s := range all {
		if net.ParseIP(s.Spec.ClusterIP) == nil {
			continue
		}
		for _, port := range s.Spec.Ports {
			address := fmt.Sprint(s.Spec.ClusterIP, ":", port.Port)
			if _, listening := n.services.backends[address]; !listening {
				if err := n.listen(address); err != nil {
					return err
				}
			}
			n.services.backends[address] = readyBehind(s.Metadata, port.Name, endpoints)
		}
	}
	return nil
}

func readyBehind(service Meta, portName string, all []endpointSlice) (ready []string) {
	for _, slice := range all {
		if slice.Metadata.Namespace != service.Namespace || slice.Metadata.Labels["kubernetes.io/service-name"] != service.Name {
			continue
		}
		for _, port := range slice.Ports {
			for _, endpoint := range slice.Endpoints {
				if port.Name == portName && endpoint.Conditions.Ready {
					ready = append(ready, fmt.Sprint(endpoint.Addresses[0], ":", port.Port))
				}
			}
		}
	}
	return ready
}

func (n *Node) listen(address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	context.AfterFunc(n.ctx, func() { listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go n.relay(client, address)
		}
	}()
	return nil
}

// relay gives a connection to one endpoint for good, and tries no other, as kube-proxy does.
func (n *Node) relay(client net.Conn, address string) {
	defer client.Close()
	n.services.mu.Lock()
	ready := n.services.backends[address]
	n.services.mu.Unlock()
	if len(ready) == 0 {
		return
	}
	pod, err := net.Dial("tcp", ready[rand.IntN(len(ready))])
	if err != nil {
		return
	}
	go func() { _, _ = io.Copy(pod, client); pod.Close() }()
	_, _ = io.Copy(client, pod)
}

// hosts stands for the cluster's DNS: it is an /etc/hosts with the Services that exist now.
func (n *Node) hosts(namespace string) ([]byte, error) {
	all, err := List[service](n.Cluster, "/api/v1/namespaces/"+namespace+"/services")
	text := []byte("127.0.0.1 localhost\n")
	for _, s := range all {
		text = fmt.Appendf(text, "%s %s %[2]s.%s %[2]s.%[3]s.svc\n", s.Spec.ClusterIP, s.Metadata.Name, namespace)
	}
	return text, err
}

// Resolve turns SERVICE.NAMESPACE.svc:PORT into the Service's address.
func (n *Node) Resolve(address string) (string, error) {
	host, port, _ := strings.Cut(address, ":")
	name, namespace, _ := strings.Cut(strings.TrimSuffix(host, ".svc"), ".")
	var s service
	err := n.Call(http.MethodGet, "/api/v1/namespaces/"+namespace+"/services/"+name, nil, &s)
	return s.Spec.ClusterIP + ":" + port, err
}

// Client returns one that reaches only Services, by their names, and keeps its connections.
func (n *Node) Client() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		address, err := n.Resolve(address)
		if err != nil {
			return nil, err
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}}}
}

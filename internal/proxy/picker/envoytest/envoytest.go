// Package envoytest runs the real Envoy before endpoint pickers, for tests and benchmarks.
package envoytest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// An Object is a part of Envoy's configuration.
type Object = map[string]any

const (
	// Destination is the header and the metadata key that name a request's endpoint.
	Destination = "x-gateway-destination-endpoint"
	// SubsetHeader stands in for a gateway's controller. Its value, which is JSON, becomes the request's subset.
	SubsetHeader = "x-test-subset"
)

// A Gateway is one listener of Envoy, with the settings that docs/gateway.md gives.
type Gateway struct {
	// Pickers are the addresses of its pickers, which speak TLS unless Plaintext is set.
	Pickers   []string
	Plaintext bool
	// HealthCheck has Envoy ask the pickers for their health, and use none that fails.
	HealthCheck bool
	// Engines, if given, make a static cluster with retries, in place of ORIGINAL_DST.
	Engines []string
	// Subsets makes SubsetHeader work. Trusting leaves out the setting that strips a client's own Destination.
	Subsets, Trusting bool
	// Modes replaces members of the filter's processing_mode, and Filter its other members.
	Modes, Filter Object
}

// An Envoy is a running process.
type Envoy struct {
	// URLs has the address of each Gateway by its name.
	URLs  map[string]string
	admin string
	cmd   *exec.Cmd
	dir   string
	ended chan struct{}
}

// Start runs Envoy from the Python environment at venv, with everything on loopback. The caller closes it.
func Start(venv string, gateways map[string]Gateway) (*Envoy, error) {
	config, _ := json.Marshal(bootstrap(gateways))
	return StartWith(venv, "json", config)
}

// StartWith is Start for a configuration of the caller's, in the format "json" or "yaml". It must have no admin port.
func StartWith(venv, format string, config []byte) (_ *Envoy, err error) {
	binaries, _ := filepath.Glob(filepath.Join(venv, "lib/python*/site-packages/envoy/_bin/envoy"))
	if len(binaries) == 0 {
		return nil, fmt.Errorf("%s has no Envoy: run make test-deps", venv)
	}
	e := &Envoy{URLs: map[string]string{}, ended: make(chan struct{})}
	e.dir, err = os.MkdirTemp("", "envoy")
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			e.Close()
		}
	}()
	admin, _ := json.Marshal(Object{"admin": Object{"address": socket("127.0.0.1:0")}})
	file, adminFile := filepath.Join(e.dir, "envoy."+format), filepath.Join(e.dir, "admin")
	if err := os.WriteFile(file, config, 0o600); err != nil {
		return nil, err
	}
	var output strings.Builder
	cmd := exec.Command(binaries[0], "-c", file, "--config-yaml", string(admin),
		"--concurrency", "1", "--disable-hot-restart", "--admin-address-path", adminFile, "--log-level", "error")
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	e.cmd = cmd
	go func() { _ = cmd.Wait(); close(e.ended) }()
	for deadline := time.After(time.Minute); !e.ready(adminFile); {
		select {
		case <-e.ended:
			return nil, fmt.Errorf("envoy has ended: %.2000s", output.String()[max(output.Len()-2000, 0):])
		case <-deadline:
			return nil, errors.New("envoy is not ready after a minute")
		case <-time.After(10 * time.Millisecond):
		}
	}
	return e, nil
}

func (e *Envoy) ready(adminFile string) bool {
	address, _ := os.ReadFile(adminFile)
	e.admin = strings.TrimSpace(string(address))
	if e.admin == "" || !strings.HasPrefix(e.get("/ready"), "LIVE") {
		return false
	}
	for _, l := range gjson.Get(e.get("/listeners?format=json"), "listener_statuses").Array() {
		e.URLs[l.Get("name").Str] = "http://" + net.JoinHostPort("127.0.0.1", l.Get("local_address.socket_address.port_value").String())
	}
	return true
}

// get returns a page of the admin port, or "".
func (e *Envoy) get(path string) string {
	req, _ := http.NewRequest(http.MethodGet, "http://"+e.admin+path, nil)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return ""
	}
	defer resp.Body.Close()
	page, _ := io.ReadAll(resp.Body)
	return string(page)
}

// Close ends the process.
func (e *Envoy) Close() {
	if e.cmd != nil {
		_ = e.cmd.Process.Kill()
		<-e.ended
	}
	os.RemoveAll(e.dir)
}

func typed(name, kind string, config Object) Object {
	config["@type"] = "type.googleapis.com/envoy.extensions." + kind
	return Object{"name": name, "typed_config": config}
}

func socket(text string) Object {
	a := netip.MustParseAddrPort(text)
	return Object{"socket_address": Object{"address": a.Addr().String(), "port_value": a.Port()}}
}

func cluster(name string, addresses []string) Object {
	endpoints := []Object{}
	for _, address := range addresses {
		endpoints = append(endpoints, Object{"endpoint": Object{"address": socket(address)}})
	}
	return Object{"name": name, "type": "STATIC", "load_assignment": Object{"cluster_name": name, "endpoints": []Object{{"lb_endpoints": endpoints}}}}
}

func bootstrap(gateways map[string]Gateway) Object {
	var listeners, clusters []Object
	for _, name := range slices.Sorted(maps.Keys(gateways)) {
		g := gateways[name]
		listeners, clusters = append(listeners, g.listener(name)), append(clusters, g.pickers(name), g.engines(name))
	}
	return Object{"static_resources": Object{"listeners": listeners, "clusters": clusters}}
}

const subsetScript = `function envoy_on_request(request)
  local text = request:headers():get("` + SubsetHeader + `")
  if text then
    local value = text:match('^"(.*)"$')
    if not value then
      value = {}
      for item in text:gmatch('"([^"]*)"') do table.insert(value, item) end
    end
    request:streamInfo():dynamicMetadata():set("envoy.lb.subset_hint", "` + Destination + `-subset", value)
  end
end`

func (g Gateway) listener(name string) Object {
	modes := Object{
		"request_header_mode": "SEND", "request_body_mode": "FULL_DUPLEX_STREAMED", "request_trailer_mode": "SEND",
		"response_header_mode": "SEND", "response_body_mode": "FULL_DUPLEX_STREAMED", "response_trailer_mode": "SEND",
	}
	maps.Copy(modes, g.Modes)
	filter := Object{
		"grpc_service": Object{"envoy_grpc": Object{"cluster_name": name + "-pickers"}}, "processing_mode": modes, "message_timeout": "60s",
		"metadata_options": Object{
			"forwarding_namespaces": Object{"untyped": []string{"envoy.lb", "envoy.lb.subset_hint"}}, "receiving_namespaces": Object{"untyped": []string{"envoy.lb"}},
		},
	}
	maps.Copy(filter, g.Filter)
	var filters []Object
	if g.Subsets {
		filters = append(filters, typed("subset", "filters.http.lua.v3.Lua", Object{"default_source_code": Object{"inline_string": subsetScript}}))
	}
	filters = append(filters, typed("picker", "filters.http.ext_proc.v3.ExternalProcessor", filter), typed("router", "filters.http.router.v3.Router", Object{}))
	route := Object{"cluster": name + "-engines", "timeout": "0s"}
	if g.Engines != nil {
		route["retry_policy"] = Object{"retry_on": "connect-failure,retriable-status-codes", "retriable_status_codes": []int{503}, "num_retries": 2}
	}
	host := Object{"name": name, "domains": []string{"*"}, "routes": []Object{{"match": Object{"prefix": "/"}, "route": route}}}
	settings := Object{"stat_prefix": name, "http_filters": filters, "route_config": Object{"virtual_hosts": []Object{host}}, "http_protocol_options": Object{"enable_trailers": true}}
	if !g.Trusting {
		settings["early_header_mutation_extensions"] = []Object{
			typed("strip", "http.early_header_mutation.header_mutation.v3.HeaderMutation", Object{"mutations": []Object{{"remove": Destination}}}),
		}
	}
	manager := typed("http", "filters.network.http_connection_manager.v3.HttpConnectionManager", settings)
	return Object{"name": name, "address": socket("127.0.0.1:0"), "filter_chains": []Object{{"filters": []Object{manager}}}}
}

func (g Gateway) pickers(name string) Object {
	c := cluster(name+"-pickers", g.Pickers)
	c["typed_extension_protocol_options"] = Object{"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": Object{
		"@type": "type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions", "explicit_http_config": Object{"http2_protocol_options": Object{}},
	}}
	if !g.Plaintext {
		c["transport_socket"] = typed("tls", "transport_sockets.tls.v3.UpstreamTlsContext", Object{})
	}
	if g.HealthCheck {
		c["common_lb_config"] = Object{"healthy_panic_threshold": Object{"value": 0}}
		c["health_checks"] = []Object{{
			"timeout": "5s", "interval": "0.05s", "no_traffic_interval": "0.05s", "healthy_threshold": 1, "unhealthy_threshold": 1,
			"grpc_health_check": Object{"service_name": "envoy.service.ext_proc.v3.ExternalProcessor"},
		}}
	}
	return c
}

func (g Gateway) engines(name string) Object {
	if g.Engines == nil {
		return Object{
			"name": name + "-engines", "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED", "http_protocol_options": Object{"enable_trailers": true},
			"original_dst_lb_config": Object{"use_http_header": true, "http_header_name": Destination},
		}
	}
	policy := func(name, kind string, config Object) Object {
		return Object{"policies": []Object{{"typed_extension_config": typed("envoy.load_balancing_policies."+name, "load_balancing_policies."+name+".v3."+kind, config)}}}
	}
	key := func(name string) Object { return Object{"key": "envoy.lb", "path": []Object{{"key": name}}} }
	c := cluster(name+"-engines", g.Engines)
	c["load_balancing_policy"] = policy("override_host", "OverrideHost", Object{
		"override_host_sources": []Object{{"metadata": key(Destination)}}, "selected_host_key": key(Destination + "-served"),
		"fallback_policy": policy("round_robin", "RoundRobin", Object{}),
	})
	return c
}

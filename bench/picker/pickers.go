package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// The pickers besides Stoker.
const llmd, stubbed = "llm-d", "stub"

// llmdConfig has the scorers and weights that llm-d uses by default, with endpoints from a file.
const llmdConfig = `apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
- {name: file, type: file-discovery, parameters: {path: %q}}
- type: queue-scorer
- type: kv-cache-utilization-scorer
- type: prefix-cache-scorer
- type: metrics-data-source
- type: core-metrics-extractor
schedulingProfiles:
- name: default
  plugins:
  - {pluginRef: queue-scorer, weight: 2}
  - {pluginRef: kv-cache-utilization-scorer, weight: 2}
  - {pluginRef: prefix-cache-scorer, weight: 3}
dataLayer:
  discovery: {endpoints: {pluginRef: file}}
  sources:
  - {pluginRef: metrics-data-source, extractors: [{pluginRef: core-metrics-extractor}]}
`

// A picker is a running process, with engines of its own.
type picker struct {
	*routers.Process
	name, address string
	engines       []*mock.Server
	// url is that of Envoy's listener for it.
	url string
}

func (p *picker) start(config mock.Config) error {
	port := routers.FreePort()
	p.address = "127.0.0.1:" + port
	var addresses []string
	for range engines {
		engine, err := mock.Start(config)
		if err != nil {
			return err
		}
		p.engines, addresses = append(p.engines, engine), append(addresses, strings.TrimPrefix(engine.URL(), "http://"))
	}
	var command []string
	switch p.name {
	case routers.Stoker:
		command = []string{"bin/stoker", "serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--picker", p.address}
		for _, address := range addresses {
			command = append(command, "--worker", address)
		}
	case stubbed:
		command = append([]string{os.Args[0], "-stub", p.address}, addresses...)
	case llmd:
		file, list := filepath.Join("bench", "out", "llm-d-endpoints.yaml"), "endpoints:\n"
		for i, address := range addresses {
			host, port, _ := net.SplitHostPort(address)
			list += fmt.Sprintf("- {name: engine-%d, address: %q, port: %q}\n", i, host, port)
		}
		if err := os.WriteFile(file, []byte(list), 0o644); err != nil {
			return err
		}
		command = []string{
			".cache/peer-llm-d/epp", "--config-text", fmt.Sprintf(llmdConfig, file), "--pool-name", "bench", "--tracing=false", "--metrics-endpoint-auth=false",
			"--grpc-port", port, "--grpc-health-port", routers.FreePort(), "--metrics-port", routers.FreePort(),
		}
	}
	var err error
	p.Process, err = routers.Spawn("picker-"+p.name, nil, command...)
	return err
}

func (p *picker) close() {
	if p.Process != nil {
		p.Kill()
	}
	for _, engine := range p.engines {
		engine.Close()
	}
}

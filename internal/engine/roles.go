package engine

import (
	"bytes"
	"cmp"
	"fmt"
	"path"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// What an engine shows of itself comes before the role= of its spec, which is trusted where it shows nothing.

// NeedsPair reports whether the engine cannot serve a request alone.
func (i *Info) NeedsPair() bool { return i.Pairing.AtOnce }

// OnlyDecodes reports whether the engine never computes a prompt, and so needs no prefix cache.
func (i *Info) OnlyDecodes() bool { return i.NeedsPair() && !i.Pairing.Role.Prefills() }

// takeRole settles the engine's role, given that of its spec. Its kind's probe has filled in the rest of Pairing.
func (i *Info) takeRole(given gauge.Role) {
	p := &i.Pairing
	switch {
	case p.Engine == "":
		i.RoleRefused = cmp.Or(i.RoleRefused, "only vLLM and SGLang can split a request")
	case p.Role != gauge.NoRole:
		i.RoleRefused = "the engine runs with --disaggregation-mode " + p.Role.String()
	case p.AtOnce && given == gauge.Both:
		i.RoleRefused = "an SGLang engine has one role at a time"
	default:
		p.Role = given
	}
	if given == gauge.NoRole || given == p.Role {
		i.RoleRefused = ""
	} else {
		i.RoleRefused = fmt.Sprintf("role=%s is passed over: %s", given, i.RoleRefused)
		i.warnf("%s", i.RoleRefused)
	}
	if p.Role == gauge.NoRole {
		*p = gauge.Pairing{}
	}
}

// readVLLMBuild notes what NIXL's handshake compares and a page shows: the version, and the
// --model that /v1/models gives as a root. No page tells pulling from pushing.
func (i *Info) readVLLMBuild(lacksNIXL bool) {
	switch build := (gauge.Build{Engine: string(VLLM), Release: i.Version}); {
	case i.Rules.Server == prompt.VLLMRust: // Its roots and its metrics are its own.
		i.Pairing.Build = build
	case lacksNIXL:
		i.RoleRefused = "the engine's metrics show no NixlConnector in its --kv-transfer-config"
	default:
		for _, model := range i.Models {
			if model.Parent == "" {
				build.Model = cmp.Or(build.Model, model.Root)
			}
		}
		i.Pairing.Build = build
	}
}

// lacksNIXL reports whether a page of vLLM's metrics is sure to have been made with no NIXL connector.
// That has counters from its start, in every release that gives the reasons why requests wait.
func lacksNIXL(page []byte) bool {
	return bytes.Contains(page, []byte("vllm:num_requests_waiting_by_reason")) && !bytes.Contains(page, []byte("vllm:nixl_"))
}

// readSGLangRole reads /server_info, which may be missing.
func (i *Info) readSGLangRole(server gjson.Result) {
	// After /pd_role_switch, only the schedulers' states have the new mode.
	mode := cmp.Or(server.Get("internal_states.0.disaggregation_mode").Str, server.Get("disaggregation_mode").Str)
	role := sglangRole(mode)
	if role == gauge.NoRole && mode != "" {
		i.RoleRefused = "the engine runs without --disaggregation-mode"
		return
	}
	build := gauge.Build{AtOnce: true, Engine: string(SGLang), Release: i.Version}
	// The engines do not compare their weights, and machines may keep the same ones in different places.
	if weights := server.Get("model_path").Str; weights != "" {
		build.Model = strings.ToLower(path.Base(weights))
	}
	// A decoder exits on meeting a prefiller with pages of another size.
	if backend, page := server.Get("disaggregation_transfer_backend").Str, count(server.Get("page_size")); backend != "" && page > 0 {
		build.Transfer = fmt.Sprintf("%s with --page-size %d", backend, page)
	}
	i.Pairing = gauge.Pairing{Role: role, Build: build}
	if port := count(server.Get("disaggregation_bootstrap_port")); role == gauge.Prefill && port < 1<<16 {
		i.BootstrapPort = port
	}
}

func sglangRole(mode string) gauge.Role {
	if role, _ := gauge.ParseRole(mode); role != gauge.Both { // Any other mode is no role.
		return role
	}
	return gauge.NoRole
}

#!/usr/bin/env bash
# Installs a Kubernetes control plane, kubectl and Helm, and the definitions of other projects' kinds.
source "$(dirname "$0")/lib.sh"

root=$(realpath .cache)/kubernetes
if [ ! -x "$root/bin/helm" ]; then
	type -P micromamba >/dev/null || { echo "the Kubernetes tests need micromamba to install a control plane" >&2; exit 1; }
	micromamba create --quiet --yes --prefix "$root" --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd kubernetes-helm=4
fi
mkdir -p "$root/definitions"

# define MODULE@VERSION PATH KIND... takes each PATH_KIND.yaml out of a Go module.
define() {
	local module=$1 path=$2 kind dir
	shift 2
	for kind; do
		[ -f "$root/definitions/$kind.yaml" ] && continue
		dir=$(cd / && go mod download "$module" && go list -m -f '{{.Dir}}' "$module")
		install -m 644 "$dir/${path}_$kind.yaml" "$root/definitions/$kind.yaml"
	done
}

define sigs.k8s.io/gateway-api-inference-extension@v1.6.2 config/crd/bases/inference.networking.k8s.io inferencepools
define sigs.k8s.io/gateway-api@v1.7.1 config/crd/standard/gateway.networking.k8s.io httproutes
define github.com/prometheus-operator/prometheus-operator@v0.95.2 example/prometheus-operator-crd/monitoring.coreos.com podmonitors
define github.com/kedacore/keda/v2@v2.20.2 config/crd/bases/keda.sh scaledobjects triggerauthentications

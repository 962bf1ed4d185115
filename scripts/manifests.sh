#!/usr/bin/env bash
# Writes the manifests of deploy/kubernetes from the chart. With --check, it only compares them.
source "$(dirname "$0")/lib.sh"
scripts/kubernetes-deps.sh

# render FILE [FLAG...]
render() {
	echo "# scripts/manifests.sh writes this file from deploy/helm/stoker."
	.cache/kubernetes/bin/helm template stoker deploy/helm/stoker --kubeconfig /dev/null --kube-version 1.29.0 \
		--values deploy/kubernetes/base.values.yaml --show-only "templates/$1" "${@:2}" | sed '/^# Source: /d; /^$/d'
}

for file in base/{router,bus,engine,network}.yaml store/engine.yaml; do
	text=$(render "${file#*/}" --values "deploy/kubernetes/${file%/*}.values.yaml")
	if [ "${1-}" != --check ]; then
		echo "$text" >"deploy/kubernetes/$file"
	elif ! diff -u "deploy/kubernetes/$file" - <<<"$text"; then
		echo "deploy/kubernetes/$file differs from the chart: change the chart, and run scripts/manifests.sh" >&2
		exit 1
	fi
done

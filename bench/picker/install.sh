#!/usr/bin/env bash
# Builds llm-d's picker, which takes about ten minutes of CPU. Envoy comes with make test-deps.
source "$(dirname "$0")/../../scripts/lib.sh"

[ -x .cache/peer-llm-d/epp ] ||
	GOBIN=$(pwd -P)/.cache/peer-llm-d CGO_ENABLED=0 go install github.com/llm-d/llm-d-router/cmd/epp@v1.0.0

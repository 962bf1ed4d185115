#!/usr/bin/env bash
# Installs the peer routers, each in its own environment.
source "$(dirname "$0")/../../scripts/lib.sh"

# Dynamo's frontend and mocker run without aisimulate, whose build needs an outside index.
venv peer-dynamo --only-binary :all: --override <(echo 'aisimulate ; sys_platform=="never"') ai-dynamo==1.6.1
venv peer-smg smg==1.13.0
venv peer-vllm-router vllm-router==0.1.17
venv peer-sglang-router sglang-router==0.3.2

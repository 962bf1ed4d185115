#!/usr/bin/env bash
# Installs Mooncake and LMCache, each in its own environment. LMCache borrows torch and
# its other large dependencies from the vLLM of `make e2e`, and changes nothing there.
source "$(dirname "$0")/../../scripts/lib.sh"

venv peer-mooncake --no-deps mooncake-transfer-engine-non-cuda==0.3.13.post1 numpy
if ! .cache/peer-mooncake/bin/python -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")' 2>/dev/null; then
	echo "bench/transfer needs libibverbs, which Mooncake links to: apt-get install libibverbs1" >&2
	exit 1
fi

scripts/e2e-deps.sh vllm
venv peer-lmcache --no-deps lmcache==0.5.7.post1 aiofile caio aiofiles awscrt nvtx sortedcontainers redis \
	opentelemetry-exporter-prometheus==0.61b0 nixl==1.5.2 nixl-cu13==1.5.2
packages=lib/python3.11/site-packages
echo "../../../../vllm/$packages" >".cache/peer-lmcache/$packages/vllm.pth"

#!/usr/bin/env bash
# Installs real engines and tests against them. Arguments choose among the parts below.
source "$(dirname "$0")/lib.sh"

# Each line has a part, a pattern for its tests, and what they need of scripts/e2e-deps.sh.
parts='
vllm-0.32  ^TestMatrix$/^vllm-0.32$|VLLM|^TestPooling  vllm vllm-mla models nats kubernetes
vllm-0.36  ^TestMatrix$/^vllm-0.36$                    vllm-new models
vllm-rust  ^TestMatrix$/^vllm-rust$                    vllm-new models
sglang     ^TestMatrix$/^sglang$|SGLang                sglang models
llama.cpp  ^TestMatrix$/^llama.cpp$|LlamaCpp           llama
matrix     ^TestMatrix$                                vllm-mla vllm-new sglang llama models
streams    ^TestStreams                                vllm vllm-new sglang scripted
store      ^TestStore                                  vllm
sharing    ^TestSharing                                vllm weights nats
connector  ^TestConnector                              vllm-mla vllm-async vllm-new nixl models
split      ^TestSplit                                  vllm vllm-new nixl sglang mooncake weights
picker     ^TestPicker                                 vllm
profile    ^TestProfile                                vllm
nats       ^TestCluster                                nats
pods       ^TestPods                                   kubernetes
kubernetes ^TestKubernetes                             kubernetes nats
prompts    Engine                                      vllm-new sglang models
'

# Each engine takes a core and a few GB.
run() {
	STOKER_TEST_STRICT=1 go test -tags e2e -count 1 -parallel 2 -timeout 2h "$@"
}

lookup() {
	awk -v part="$1" '$1 == part' <<<"$parts" | grep . ||
		{ echo "no part is called $1; choose among" $(awk '{ print $1 }' <<<"$parts") >&2; exit 2; }
}

if [ $# = 0 ]; then
	scripts/e2e-deps.sh
	run -v ./e2e
	set -- prompts
fi
for part; do
	lookup "$part" >/dev/null
done
for part; do
	read -r _ tests needs <<<"$(lookup "$part")"
	scripts/e2e-deps.sh $needs
	if [ "$part" = prompts ]; then
		run -run "$tests" ./internal/prompt
	elif [ "$part" = kubernetes ]; then
		run -v -run "$tests" -parallel 4 ./e2e # These mostly wait.
	else
		run -v -run "$tests" ./e2e
	fi
done

#!/usr/bin/env bash
# Installs Stoker outside the checkout in each way that docs/quickstart.md gives, and runs it.
# The archive and the wheel come from dist, so run make release first; git gives the last commit.
source "$(dirname "$0")/lib.sh"

[ -f dist/SHA256SUMS ] || { echo "dist is empty: run make release" >&2; exit 1; }
repository=$PWD
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

# demo BINARY fails unless both policies serve every request and Stoker's has the higher hit rate.
demo() (
	cd "$outside"
	"$1" --version
	"$1" demo --exit --json | python3 -c '
import json, sys
plain, ours = json.load(sys.stdin)["runs"]
assert plain["errors"] == ours["errors"] == 0 and ours["hit_rate"] > plain["hit_rate"], (plain, ours)
print("demo: hit rate", round(plain["hit_rate"], 2), "then", round(ours["hit_rate"], 2))'
)

echo "== From the archive"
(cd dist && shasum -a 256 --check --quiet SHA256SUMS)
mkdir "$outside/bin"
tar -xzf dist/stoker-*-"$(go env GOHOSTOS)-$(go env GOHOSTARCH)".tar.gz -C "$outside/bin" --strip-components 1
demo "$outside/bin/stoker"

echo "== From a clone, with make build"
git clone --quiet "file://$repository" "$outside/clone"
make --silent -C "$outside/clone" build
demo "$outside/clone/bin/stoker"

echo "== From a git URL, with go install"
module=$(go list -m)
commit=$(git rev-parse HEAD)
(
	cd "$outside"
	GOBIN=$outside/gobin CGO_ENABLED=0 GOPRIVATE=$module GIT_CONFIG_COUNT=1 \
		GIT_CONFIG_KEY_0="url.file://$repository.insteadOf" GIT_CONFIG_VALUE_0="https://$module" \
		go install "$module/cmd/stoker@$commit"
)
demo "$outside/gobin/stoker"

echo "== The connector from its wheel, with the archive's store"
uv venv --quiet --python 3.11 "$outside/venv"
uv pip install --quiet --python "$outside/venv/bin/python" dist/*.whl "$(grep ^pytest= scripts/requirements.txt)"
# The tests look for bin/stoker two folders up. With no source beside them, they import the wheel.
mkdir "$outside/python"
cp -R python/tests "$outside/python"
cd "$outside/python"
../venv/bin/python -c 'import stoker_vllm; print(stoker_vllm.__file__)'
../venv/bin/python -m pytest --quiet tests/test_client.py tests/test_engine.py

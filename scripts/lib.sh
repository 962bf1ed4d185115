# Shared by the install scripts, which put everything under the ignored .cache folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
mkdir -p .cache

# uv runs the uv package manager, installing a private copy if there is none.
uv() {
	if type -P uv >/dev/null && command uv --version >/dev/null 2>&1; then
		command uv "$@"
		return
	fi
	if [ ! -x .cache/uv/bin/uv ]; then
		python3 -m venv .cache/uv
		.cache/uv/bin/pip install --quiet uv
	fi
	.cache/uv/bin/uv "$@"
}

# venv NAME ARG... installs packages into the Python environment .cache/NAME.
venv() {
	local dir=.cache/$1
	shift
	[ -x "$dir/bin/python" ] || uv venv --quiet --python 3.11 "$dir"
	uv pip install --quiet --python "$dir/bin/python" "$@"
}

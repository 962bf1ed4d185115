#!/usr/bin/env bash
# release.sh VERSION OS/ARCH... fills dist with an archive for each platform, the Helm chart,
# the connector's wheel and their checksums. One commit and version give the same bytes anywhere.
source "$(dirname "$0")/lib.sh"

version=${1:?there is no git history to name the release by: run make release VERSION=v1.2.3}
shift
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 315532800)}

rm -rf dist
go run ./scripts/archive -version "$version" -time "$SOURCE_DATE_EPOCH" -out dist -chart deploy/helm/stoker "$@"
# The wheel names the release of flit that wrote it.
uv build --quiet --wheel --no-create-gitignore --build-constraint <(echo flit_core==4.2.0) --out-dir dist python
cd dist
LC_ALL=C shasum -a 256 -- stoker* | tee SHA256SUMS

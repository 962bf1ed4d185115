#!/usr/bin/env bash
# Builds the program that drives Dynamo's index. It needs cargo, and takes some minutes the first time.
source "$(dirname "$0")/../../scripts/lib.sh"

if ! type -P cargo >/dev/null; then
	echo "bench/index needs cargo, to build Dynamo's index: see https://rustup.rs" >&2
	exit 1
fi
cargo build --release --locked --manifest-path bench/index/peer/Cargo.toml --target-dir .cache/index-peer

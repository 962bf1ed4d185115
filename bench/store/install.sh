#!/usr/bin/env bash
# Checks for fio, which comes from the system's own packages.
source "$(dirname "$0")/../../scripts/lib.sh"

if ! command -v fio >/dev/null; then
	echo "bench/store needs fio: apt-get install fio" >&2
	exit 1
fi

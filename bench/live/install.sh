#!/usr/bin/env bash
# The live comparison runs the same peers as the router benchmark.
exec "$(dirname "$0")/../router/install.sh"

#!/usr/bin/env bash
# Builds the real nats-server command, at the version in go.mod.
source "$(dirname "$0")/lib.sh"
CGO_ENABLED=0 go build -o .cache/nats/nats-server github.com/nats-io/nats-server/v2

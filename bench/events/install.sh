#!/usr/bin/env bash
# Installs pyzmq, so that the publisher is the library that engines use.
source "$(dirname "$0")/../../scripts/lib.sh"
venv events-publisher "$(grep '^pyzmq' scripts/requirements.txt)"

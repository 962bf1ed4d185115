#!/usr/bin/env bash
# The peer is Stoker's own LRU, so there is nothing to install.

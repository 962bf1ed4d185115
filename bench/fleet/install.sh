#!/usr/bin/env bash
# This part has no peer, and its bus is the embedded server.

apiVersion: v2
name: stoker
description: A KV-cache-aware router for LLM engines
type: application
# make release puts the release's number here.
version: 0.0.0
# Engines run as sidecars of their agents.
kubeVersion: ">=1.29.0-0"

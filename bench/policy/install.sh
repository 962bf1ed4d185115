#!/usr/bin/env bash
# The peers' policies are built into Stoker as baselines, so there is nothing to install.

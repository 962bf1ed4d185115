#!/usr/bin/env bash
# The miss account is compared with the simulator, so there is no peer to install.

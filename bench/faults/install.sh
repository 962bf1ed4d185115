#!/usr/bin/env bash
# The fault runs need nothing but bin/stoker.

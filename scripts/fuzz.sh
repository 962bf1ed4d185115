#!/usr/bin/env bash
# Runs each fuzz test for FUZZTIME (5m), JOBS (1) at once with one worker each, and fails if any does.
# ONLY is a regular expression that chooses some by "PACKAGE NAME". Their output is kept in .cache/fuzz.
source "$(dirname "$0")/lib.sh"

# fuzz PACKAGE NAME runs one, and prints its line.
fuzz() {
	local log=.cache/fuzz/$1/$2.log verdict=pass executions
	mkdir -p "${log%/*}"
	# By default Go may spend a minute shrinking each new input, and fuzz nothing meanwhile.
	go test "./$1" -run '^$' -fuzz "^$2\$" -fuzztime "${FUZZTIME:-5m}" -fuzzminimizetime 20x -parallel 1 >"$log" 2>&1 || verdict="FAIL: see $log"
	executions=$(sed -n 's/^fuzz: .* execs: \([0-9]*\).*/\1/p' "$log" | tail -n 1)
	# Go passes a test that was skipped, or that a build constraint left out.
	[[ $verdict != pass || ${executions:-0} -gt 0 ]] || verdict="FAIL: nothing was fuzzed, see $log"
	printf '%-30s %-32s %11d executions  %s\n' "$1" "$2" "${executions:-0}" "$verdict"
	[ "$verdict" = pass ]
}
export -f fuzz

tests=$(git grep --untracked -oE '^func Fuzz[A-Za-z0-9_]*' -- '*_test.go' | sed -E 's|/[^/]*:func | |' | grep -E -- "${ONLY:-.}") || {
	echo "no fuzz test matches ${ONLY:-.}" >&2
	exit 1
}
xargs -L 1 -P "${JOBS:-1}" bash -c 'fuzz "$@"' fuzz <<<"$tests"

#!/usr/bin/env bash
# Installs what the dashboard's test needs: Playwright's driver, the axe
# accessibility checker, and Debian's Chromium if no browser is on PATH.
source "$(dirname "$0")/lib.sh"

npm install --silent --no-audit --no-fund --prefix .cache/browser playwright-core@1.64.1 axe-core@4.11.0

# The test runs .cache/browser/chromium. CHROMIUM may name a browser that is not on PATH.
find_browser() {
	local name
	for name in ${CHROMIUM:+"$CHROMIUM"} chromium chromium-browser google-chrome; do
		type -P "$name" && return
	done
}

if ! find_browser >/dev/null && [ "$(id -u)" = 0 ] && type -P apt-get >/dev/null; then
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-liberation >/dev/null
fi
if browser=$(find_browser); then
	ln -sf "$browser" .cache/browser/chromium
else
	echo "The dashboard's test needs Chromium or Chrome: install one, or set CHROMIUM to its path." >&2
fi

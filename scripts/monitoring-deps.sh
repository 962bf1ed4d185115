#!/usr/bin/env bash
# Puts prometheus and promtool in .cache/prometheus/bin, for the tests of the
# alert rules and the Grafana dashboard. It starts no service.
source "$(dirname "$0")/lib.sh"

dir=$PWD/.cache/prometheus
[ -x "$dir/bin/promtool" ] && exit
mkdir -p "$dir/bin"

if type -P prometheus promtool >/dev/null; then
	ln -sf "$(type -P prometheus)" "$(type -P promtool)" "$dir/bin"
elif type -P apt-get >/dev/null; then
	cd "$dir"
	[ "$(id -u)" != 0 ] || apt-get update -qq
	# Newer releases have promtool in a package of its own.
	apt-get download -qq prometheus $(apt-cache show promtool >/dev/null 2>&1 && echo promtool)
	for package in *.deb; do
		dpkg-deb --extract "$package" unpacked
	done
	mv unpacked/usr/bin/{prometheus,promtool} bin
	rm -r unpacked ./*.deb
else
	echo "The tests of the alert rules need Prometheus: put prometheus and promtool on PATH." >&2
fi

#compdef stoker
_stoker() {
	local -a lines
	lines=(${(f)"$(${~words[1]} __complete "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
	if [[ $lines[1] == :files ]]; then
		compset -P '--*='
		_files
	else
		lines=(${lines//$'\t'/:})
		_describe stoker lines
	fi
}
# The file may be loaded from fpath, or sourced.
if [[ $funcstack[1] == _stoker ]]; then
	_stoker "$@"
else
	compdef _stoker stoker
fi

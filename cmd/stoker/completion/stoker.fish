# Completion of stoker for fish.
function __stoker_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    set -l lines ($program __complete $words[2..] "$word" 2>/dev/null)
    if test "$lines[1]" = :files
        set -l flag (string match -r -- '^--[^=]*=' "$word")
        set lines "$flag"(__fish_complete_path (string replace -r -- '^--[^=]*=' '' "$word"))
    end
    string join \n -- $lines
end
complete -c stoker -f -a '(__stoker_complete)'

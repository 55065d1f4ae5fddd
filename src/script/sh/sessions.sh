#!/bin/bash
# A node's session host: the child of its worker, inside the container if there is one, that starts
# every ssh session. A relay makes a directory in $TOW_DOOR with start.sh and the FIFOs `in`, `out`, `err`
# and `status`, and writes its path to the FIFO `sessions`.
# That directory keeps the name `door`, by which running allocations of the first release know it.
(umask 077 && mkdir -p "$TOW_DOOR") && [[ -O $TOW_DOOR ]] || exit
[[ -p $TOW_DOOR/sessions ]] || mkfifo "$TOW_DOOR/sessions" || exit
exec 3<>"$TOW_DOOR/sessions"

# Signals to the job are for its task. A handler, unlike ignoring them, is not passed on to sessions.
# shellcheck disable=SC2086
trap : $TOW_SIGNALS TERM

echo $$ >"$TOW_DOOR/pid"
while read -r -u 3 box; do
  (
    box=$TOW_DOOR/${box##*/}
    exec 3>&- 4>"$box/status"
    set -m
    (trap - INT QUIT && TOW_JOB=$box exec sh "$box/start.sh") <"$box/in" >"$box/out" 2>"$box/err" 4>&- &
    echo $! >"$box/pid"
    wait $!
    set -- $?
    : >"$box/pid"
    echo "$1" >&4
  ) 2>/dev/null &
done

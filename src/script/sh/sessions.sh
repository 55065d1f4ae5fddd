#!/bin/bash
# A node's session host: the step, inside the container if there is one, in which every ssh session
# runs. It lasts as long as the allocation, and so does what a session leaves running.
door=$1
export TOW_DOOR=$door
(umask 077 && mkdir -p "$door") && [[ -O $door ]] || exit
[[ -p $door/sessions ]] || mkfifo "$door/sessions" || exit
exec 3<>"$door/sessions"

# shellcheck disable=SC2317
leave() {
  local process variable
  trap '' TERM
  # Without cgroups, Slurm loses sight of a daemon.
  [[ -n $TOW_CGROUP ]] || for process in /proc/[0-9]*; do
    [[ -O $process && $process != /proc/$$ ]] || continue
    while read -r -d '' variable; do
      [[ $variable != "TOW_DOOR=$door" ]] || kill -KILL "${process#/proc/}"
    done <"$process/environ"
  done 2>/dev/null
  [[ -n ${TOW_CONTAINER:-} ]] || { rm -rf --one-file-system "$door" && rmdir "${door%/*}" "${door%/*/*}"; } 2>/dev/null
}
trap leave EXIT

# Signals to the job are for its task. A handler, unlike ignoring them, is not passed on to sessions.
# shellcheck disable=SC2086
trap : $TOW_SIGNALS TERM
if [[ -n ${TOW_CONTAINER:-} ]]; then
  # shellcheck disable=SC2086
  { trap '' $TOW_SIGNALS TERM; read -r _ <"$door/alive"; echo >&3; } &
else
  trap '[[ $(timeout 2 squeue --noheader --states=all --jobs="$TOW_SLURM_JOB" --format=%T) == RUNNING ]] || exit' TERM
fi

echo $$ >"$door/pid"
while read -r -u 3 box && [[ -n $box ]]; do
  (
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

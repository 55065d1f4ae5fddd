#!/bin/sh
# One rank of a job. Its output goes to stderr: under --unbuffered, stdout is a terminal. That
# carries our own reports instead, which keeps srun's remarks on exit codes out of the log.

# bash, unlike dash, can give a background command its SIGINT back.
[ -n "${BASH:-}" ] || ! command -v bash >/dev/null || exec bash "$0"
exec 3>&1 1>&2
# What srun printed before this byte is not the job's.
printf '\1'
shell='sh'
[ -z "${BASH:-}" ] || shell=bash

# With cgroups, Slurm signals only this process. A trap runs during `wait`, but not during a command.
trap 'signalled=1; trap "" TERM; [ -z "$TOW_CGROUP" ] || kill -TERM 0' TERM
signalled=
# shellcheck disable=SC2016
(trap - INT QUIT && exec "$shell" -c '. "$TOW_HOLD/enter.sh"; . "$0"' "$TOW_JOB/$TOW_PHASE.sh") </dev/null &
wait $!
code=$?
if [ -n "$signalled" ]; then
  wait $!
  code=$?
  # The script was already collected: shells say 127, and bash -1 if that was during the trap.
  case $code in 127 | -1) code=143 ;; esac
fi
trap - TERM
echo "tow exited $TOW_RANK $code" >&3
[ -n "$signalled" ] || read -r _

# Where no cgroup ends what the script left running, srun would wait a minute for its output.
# A pipe is this step's alone; a file or device could be anyone's.
[ -z "$TOW_CGROUP" ] && [ -p /proc/$$/fd/2 ] || exit 0
# Only this script's descendants can hold it. After a quick one, their numbers are the latest.
read -r _ _ _ _ last </proc/loadavg
set -- /proc/[0-9]*
# shellcheck disable=SC3028
[ "${SECONDS:-1}" != 0 ] || [ "${last:-0}" -lt $$ ] || eval "set -- /proc/{$$..$last}"
for process; do
  case ${process#/proc/} in "$$" | "$PPID") continue ;; esac
  # shellcheck disable=SC3013
  if [ "$process/fd/1" -ef /proc/$$/fd/2 ] || [ "$process/fd/2" -ef /proc/$$/fd/2 ]; then
    # Slurm's own process writes to the same pipe.
    { read -r name <"$process/comm" && [ "${name#slurm}" = "$name" ] && kill -KILL "${process#/proc/}"; } 2>/dev/null
  fi
done
exit 0

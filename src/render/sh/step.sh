#!/bin/sh
# One rank of a job. Its output goes to stderr: under --unbuffered, stdout is a terminal. That
# carries our own reports instead, which keeps srun's remarks on exit codes out of the log.

# bash, unlike dash, can give a background command its SIGINT back.
[ -n "${BASH:-}" ] || ! command -v bash >/dev/null || exec bash "$0"
exec 3>&1 1>&2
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
[ -z "$TOW_CGROUP" ] || exit 0
for process in /proc/[0-9]*; do
  case ${process#/proc/} in "$$" | "$PPID") continue ;; esac
  # shellcheck disable=SC3013
  if [ "$process/fd/1" -ef /proc/$$/fd/2 ] || [ "$process/fd/2" -ef /proc/$$/fd/2 ]; then
    # Slurm's own process writes to the same pipe.
    case $(cat "$process/comm" 2>/dev/null) in
      slurm*) ;;
      *) kill -KILL "${process#/proc/}" 2>/dev/null ;;
    esac
  fi
done
exit 0

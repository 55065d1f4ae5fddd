#!/bin/sh
# One rank of a job. Its output goes to stderr: under --unbuffered, stdout is a terminal. That
# carries our own reports instead, which keeps srun's remarks on exit codes out of the log.
exec 3>&1 1>&2
trap : TERM
shell='sh'
! command -v bash >/dev/null || shell=bash
# shellcheck disable=SC2016
"$shell" -c '. "$TOW_HOLD/enter.sh"; . "$0"' "$TOW_JOB/$TOW_PHASE.sh" </dev/null
echo "tow exited $TOW_RANK $?" >&3
read -r _

# Where no cgroup ends what the script left running, srun would wait a minute for its output.
while read -r line; do
  case $line in */step_*) exit 0 ;; esac
done 2>/dev/null </proc/self/cgroup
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

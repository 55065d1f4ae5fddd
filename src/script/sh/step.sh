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

# pass_on SIGNAL: with cgroups, Slurm signals only this process. One that is not a request to
# end goes only to the programs that handle it, and so spares a launcher or a `tee`.
# shellcheck disable=SC2317
pass_on() {
  woken=1
  echo "tow signalled $TOW_RANK $1" >&3
  case $1 in
    TERM)
      stopping=1
      # Slurm repeats TERM after a grace period, and a program that is saving must not get it twice.
      trap '' TERM
      [ -z "$TOW_CGROUP" ] || kill -s TERM 0
      ;;
    # Not to the whole group: Apptainer's own process is in it, and would send the signal back.
    HUP | INT | QUIT | ABRT) stopping=1 && signal_family "$1" true ;;
    *) signal_family "$1" handles ;;
  esac
}

# signal_family SIGNAL TEST: signals those of the script and its descendants that pass `TEST PID SIGNAL`.
# shellcheck disable=SC2317
signal_family() {
  [ -n "$TOW_CGROUP" ] || return 0
  signal=$1 test=$2 family=" $script " grown=1 chosen=
  while [ -n "$grown" ]; do
    grown=
    for file in /proc/[0-9]*/stat; do
      { read -r line <"$file"; } 2>/dev/null || continue
      # After the program's name, its parent is the second field.
      # shellcheck disable=SC2086
      set -- ${line##*) }
      case $family in
        *" ${line%% *} "*) ;;
        *" $2 "*) family="$family${line%% *} " grown=1 ;;
      esac
    done
  done
  for member in $family; do
    ! "$test" "$member" "$signal" || chosen="$chosen $member"
  done 2>/dev/null
  # shellcheck disable=SC2086
  [ -z "$chosen" ] || kill -"$signal" $chosen 2>/dev/null
}

# handles PID NUMBER: by its mask of handlers, taken in halves since shells count with a sign.
# shellcheck disable=SC2317
handles() {
  while read -r key mask; do [ "$key" != SigCgt: ] || break; done <"/proc/$1/status" || return
  if [ "$2" -gt 32 ]; then mask=${mask%????????}; else mask=${mask#????????}; fi
  [ $((0x${mask:-0} >> ($2 - 1) % 32 & 1)) = 1 ]
}

stopping='' script=none
for name in $TOW_SIGNALS TERM; do
  # shellcheck disable=SC2064
  trap "pass_on $name" "$name"
done
# shellcheck disable=SC2016
(trap - INT QUIT && exec "$shell" -c '. "$TOW_HOLD/enter.sh"; . "$0"' "$TOW_JOB/$TOW_PHASE.sh") </dev/null &
script=$!
# A trap runs during `wait`, but not during a command.
while woken=; wait "$script"; code=$?; [ -n "$woken" ] && [ "$code" -gt 128 ]; do
  ! kill -0 "$script" || continue
  wait "$script"
  # If that code was the script's own, shells now say 127, and bash -1 if it came during the trap.
  set -- $?
  case $1 in 127 | -1) ;; *) code=$1 ;; esac
  break
done 2>/dev/null
[ "$code" != -1 ] || code=143
trap - TERM
echo "tow exited $TOW_RANK $code" >&3
[ -n "$stopping" ] || read -r _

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

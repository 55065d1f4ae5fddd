# shellcheck shell=bash
phase_began() { :; }
no_scratch() { exit 1; }
setup_ended() { :; }
# shellcheck disable=SC2317
copy_session_tools() { :; }
# shellcheck disable=SC2317
report() { echo "$*" >&2; }

# Runs the task with its output in Slurm's log, and exits with the code of the rank that failed.
run_once() {
  log_files=
  start_up
  load_job 1 || exit
  mkfifo "$run/inbox-1" "$run/gate-1" || exit
  exec 4<>"$run/inbox-1"
  run_only_job
  exit "$code"
}

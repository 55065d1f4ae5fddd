# shellcheck shell=bash
# Runs a rendered task with its output in Slurm's log, and exits with the code of the rank that failed.
on_request=: on_phase=: on_setup_end=: on_job_end=: on_abandoned=:
# shellcheck disable=SC2034 # Some of these are for the host alone, and some for containers.
on_progress=report_progress on_warning=report_progress on_no_files=fail on_no_buckets=fail on_no_scratch=fail on_no_container=fail on_no_workers=fail session_tools=(bash)

report_progress() { echo "$*" >&2; }

run_once() {
  export TOW_LOG_FILES=
  exec 3<> <(:)
  start_up
  start_ticking
  start_nodes
  load_job 1 || exit
  run_alone 1
  fire_hooks_if_ending
  fire_hooks down
  await_hooks
  exit "$code"
}

# shellcheck shell=bash
# Comes before a batch script that is queued on several sites, of which only one may run.
#
# await_verdict RACE VOID: succeeds once the daemon has put `won` in the directory RACE, and prints how often the job had been
# requeued by then. With no word for a minute, it gives the nodes back and stays in the queue, on hold.
await_verdict() {
  local file until=$((SECONDS + ${TOW_RUNNER_MINUTE:-60})) count=${SLURM_RESTART_COUNT:-0}
  while ((SECONDS < until)); do
    # Opening it gets past NFS's cache, and a glob looks up no name that is missing.
    true <"$1/"
    for file in "$1"/*; do
      case ${file##*/} in
        passed-*) echo "${file##*-}" && return ;;
        won) : >"$1/passed-$count" && echo "$count" && return ;;
      esac
    done
    sleep 0.1
  done
  echo 'tow: no daemon has said whether this job has won its race, so it gives its nodes back' >&2
  [[ -e $1/batch.sh && ! -e $2 ]] && scontrol requeuehold "$SLURM_JOB_ID" >&2 && sleep 30
  false
}

# shellcheck disable=SC2154
tow_uncounted=$(await_verdict "$race" "$void") || exit
# A requeue from before the win has interrupted nothing.
export SLURM_RESTART_COUNT=$((${SLURM_RESTART_COUNT:-0} - tow_uncounted))
((SLURM_RESTART_COUNT)) || unset SLURM_RESTART_COUNT
unset race void tow_uncounted

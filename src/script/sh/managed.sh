# shellcheck shell=bash
# A managed job: this script is the task, and starts it again after an error. A pool's worker adds the
# hooks `on_begun` and `on_attempt`.
on_request=take_request on_phase=record_phase on_setup_end=note_setup on_job_end=: on_abandoned=:
# shellcheck disable=SC2034 # Some of these are for the host alone, and some for containers.
on_progress=: on_warning=: on_no_files=fail_without_files on_no_buckets=fail_without_buckets on_no_scratch=explain_no_scratch on_no_container=fail_without_container on_no_workers=fail_without_workers session_tools=(bash)

record_phase() {
  [[ $2 == run ]] || return 0
  if ((started)); then tell RECOVERED $((restarts + again)); else tell STARTED; fi
  record_state RUNNING
}

# tell STATUS [RECOVERIES]: the task's event_callback, if it has one.
tell() { "${on_event:-:}" "$@"; }

note_setup() { (($2)) || set_up=1; }
explain_no_scratch() { run= && make_scratch 2>>"$hold/jobs/1/setup-0.log"; }
fail_without_container() { finish FAILED_PRECHECKS - no_container; }
fail_without_files() { finish FAILED_PRECHECKS - no_files; }
fail_without_buckets() { finish FAILED_PRECHECKS - bucket; }
fail_without_workers() { finish FAILED_PRECHECKS - no_workers; }

# `cancel`, when its group's primary tasks have ended, or `pause SECONDS SIGNAL`, ahead of its time limit.
take_request() {
  case $1 in
    cancel) cancelled=1 && cancel_job 1 ;;
    # A task that has just ended needs no new slot.
    pause) [[ ${jobs[1.running]} == 0 && -z ${jobs[1.phases]} ]] || { paused=1 && stop_job 1 "$2" "$3" && fire_hooks preemption; } ;;
    logged) note_log_sizes "${@:2}" ;;
    examined) verdicts[$2]=$3 ;;
    tick) listen_for_silence ;;
  esac
}

# has_succeeded MEMBER.TASK: by its state, or by its log if it could not store that.
has_succeeded() {
  state_of "$1"
  [[ $state == SUCCEEDED ]] || grep -qsE "^tow-state ${1/./\\.}\.[0-9]+\.[0-9]+\.SUCCEEDED\." "$launch"/slurm/*.log
}

note() { remark 1 "$*"; }

run_managed() {
  local serial=0 again=0 errors=0 slots=0 started=0 restarts=${SLURM_RESTART_COUNT:-0} state_file='' set_up='' slurm_log
  local own=$member.$task.$attempt cancelled='' paused='' driver=$BASHPID shard=$((member / shard_size)) states=$launch/states
  ((shard == 0)) || states+=/more/$shard
  local avoided='' failed_rank='' failed_node='' batch_script=$0
  export TOW_LOG_FILES=1 TOW_ATTEMPT=$attempt TOW_TELLS_SIZES=${max_silence:-}
  # By this, Python prints its stacks at the end of a hang.
  [[ -z ${max_silence:-} ]] || export PYTHONFAULTHANDLER=${PYTHONFAULTHANDLER-1}
  exec {slurm_log}>&1 3<> <(:)
  await_states
  state_of "$member.$task"
  if [[ ${found##*/} == "$own".* ]]; then
    ! is_final "$state" || { [[ $state == SUCCEEDED ]]; exit; }
    state_file=$found
    IFS=. read -r _ _ _ serial _ _ again errors slots started _ _ _ _ avoided <<<"${found##*/}"
    note "recovery $((restarts + again)), on $SLURM_JOB_NODELIST"
  fi
  : >>"$hold/jobs/1/ranks"
  exec 2>>"$hold/jobs/1/setup-0.log"
  record_state STARTING
  claim_submission "$SLURM_JOB_NAME"
  tell SUBMITTED
  if [[ -n $found && $restarts != 0 ]]; then tell RECOVERING $((restarts + again)); else tell STARTING; fi
  # With no daemon to take it out of the queue, it ends here.
  ((${start_by:-0} == 0 || attempt || restarts || $(date +%s) <= ${start_by:-0})) || finish CANCELLED - not_started
  # An old Slurm starts a task whose forerunner it has forgotten.
  [[ -z $after ]] || has_succeeded "$member.$after" || finish CANCELLED - earlier_task
  if [[ -n $primaries ]]; then
    ! primaries_ended || finish CANCELLED - primary_ended
    follow_primaries &
  fi
  trap 'record_interruption; terminate' TERM
  if [[ -z ${pool:-} ]]; then notify_of_start "$launch"; elif [[ -n $sweep ]]; then notify_of_start "${launch%/*}/$sweep"; fi
  [[ -n $run ]] || fail_without_files
  "${on_begun:-:}"
  { for_each_home copy_files && for_each_home "${on_copied:-:}"; } || fail_without_files
  prepare_nodes
  # The ranks would be killed with this script before they have saved their state.
  trap 'interrupted=1; record_interruption' TERM
  trap 'echo "pause $((grace > 20 ? grace - 10 : grace)) ${timeout_signal:-TERM}" >&3' USR2
  while "${on_attempt:-attempt_task}"; do :; done
}

record_interruption() {
  local cause
  logged_cause
  record_state INTERRUPTED - "$cause"
  [[ -n ${pool:-} || ($cause != timeout && $cause != cancelled) ]] || notify_of_end "$launch" list_states
  case $cause in
    cancelled) tell CANCELLING && tell CANCELLED ;;
    timeout) tell FAILED ;;
    preempted | node_failure) tell RECOVERING $((restarts + again + 1)) ;;
  esac
}

# Each job has its own copy of the snapshot, and keeps it through recoveries.
copy_files() {
  local file
  for file in "$dir"/.copied-*; do [[ $file != */.copied-${TOW_SNAPSHOT##*/} ]] || return 0; done
  mkdir -p "$dir" && cp -a --reflink=auto "$TOW_SNAPSHOT/home/." "$dir/home" && is_as_launched && : >"$dir/.copied-${TOW_SNAPSHOT##*/}"
}

# A purge or another job may have changed the snapshot while this one waited.
is_as_launched() (
  [[ -n ${has_manifest:-} ]] || exit 0
  set -o pipefail
  export LC_ALL=C
  cd "$TOW_SNAPSHOT" && [[ -e manifest ]] || exit
  # A line that is on one side only stands alone. Jobs may add to the mounts, so those are given twice.
  changed=$(find . \( -type f -printf '%s %Ts %p\0' -o -printf '%y %l %p\0' \) | sed -z '\, \./home/,!p' | sort -z - manifest | uniq -zu | tr '\0' '\n') || exit
  [[ -z $changed ]] || { echo "tow: a file has been added to, removed from or changed in $TOW_SNAPSHOT, so launch again: $(head -n 1 <<<"${changed#* ./}")" >&2 && exit 1; }
)

prepare_nodes() {
  if [[ -n ${registry:-} ]]; then
    # shellcheck source=/dev/null
    eval "$(files=("$launch/jobs/$task"/secrets-*) && . "${files[-1]}" && printf '%s=%q\n' SKYPILOT_DOCKER_USERNAME "$SKYPILOT_DOCKER_USERNAME" \
      SKYPILOT_DOCKER_PASSWORD "$SKYPILOT_DOCKER_PASSWORD")"
  fi
  start_up
  start_ticking
  start_nodes
  # By this line, a session finds the workers. script/protocol/ranks.rs reads it.
  echo "workers $self $restarts $run" >>"$hold/jobs/1/ranks"
}

# Returns success if the task is to run once more.
attempt_task() {
  local began=$SECONDS reason=exit
  failed_rank='' failed_node=''
  load_job 1 || fail_without_files
  [[ -z $set_up ]] || job_setup=-
  [[ -z $cancelled ]] || finish CANCELLED - primary_ended
  [[ -n $paused ]] || run_alone 1
  find_failed_rank
  outcome=${outcome%% *}
  [[ -z ${interrupted:-} ]] || exit 143
  # A task that saves its state and exits with 0 when it is preempted has not succeeded.
  while find_cause; do
    # After the user's own warning, Slurm would let the job end as if it had finished.
    if [[ $cause == timeout ]]; then
      [[ -z $paused ]] || break
      finish FAILED - timeout
    fi
    pause 5
  done
  if [[ -n $paused ]]; then
    ((slots++ < max_slots)) || finish FAILED - timeout
    requeue "it nears its time limit, and goes on in a new slot" timeout
  fi
  case $outcome in
    SUCCEEDED) finish SUCCEEDED 0 exit ;;
    CANCELLED) finish CANCELLED - primary_ended ;;
  esac
  if [[ $workers_are == lost ]]; then
    # It takes along what `setup` has left running or put on its node's own disk.
    note "a node's worker was lost, and with it this run"
    set_up='' reason=no_workers
  elif [[ $job_daemons == keep ]]; then
    # A failure ends a job's daemons.
    tell_workers kill 1
    set_up=
  fi
  if { has_silent_node || { [[ $workers_are == lost ]] && ! restart_workers :; }; } && ((restarts < 100)); then
    requeue "a node does not answer" node_failure
  fi
  ! ran_out_of_memory 1 || reason=out_of_memory
  reason=${job_cause:-$reason}
  [[ $reason != idle_gpus ]] || finish FAILED - idle_gpus
  if [[ $reason == hang || " $free_codes " != *" $code "* ]]; then
    ((errors++ < max_errors)) || finish "${outcome/_DRIVER/}" "$code" "$reason"
    leave_bad_nodes "$reason"
  fi
  failed_rank=
  again=$((again + 1))
  # Only new nodes get new mounts.
  [[ -z ${bucket_failure:-} ]] || { again=$((again - 1)) && requeue "it goes on with its buckets mounted anew" bucket; }
  tell RECOVERING $((restarts + again))
  if [[ $reason == hang ]]; then reason='it hung'; else reason="it failed with exit code $code"; fi
  note "$reason; recovery $((restarts + again))"
  record_state STARTING
  ((SECONDS - began >= 10)) || pause $((again < 30 ? again : 30))
  [[ -z ${interrupted:-} ]] || exit 143
}

# Sets `failed_rank` and its `failed_node` by the `outcome`, if the job itself has failed.
find_failed_rank() {
  local hosts
  # shellcheck disable=SC2086
  set -- $outcome
  [[ $1 == FAILED || $1 == FAILED_SETUP ]] && [[ $3 != - ]] || return 0
  read -ra hosts <<<"$job_hosts"
  failed_rank=$3 failed_node=${hosts[$3]:-$3}
}

# requeue WORDS REASON [EXCLUDED_NODES]
requeue() {
  note "$1"
  fire_hooks preemption
  await_hooks
  tell RECOVERING $((restarts + again + 1))
  record_state INTERRUPTED - "$2"
  trap terminate TERM
  # Only a job that waits can be changed, and by then Slurm's TERM is on its way.
  (
    trap '' TERM
    scontrol requeue "$self" || exit
    [[ -z ${3:-} ]] || scontrol update JobId="$self" ExcNodeList="$3" || note "Slurm would not keep it off those nodes"
  ) || finish FAILED - no_requeue
  pause 600
  exit 143
}

# finish STATE CODE REASON: the last job of a launch takes its secrets away.
finish() {
  local secrets=("$launch"/jobs/*/secrets-*) end=("$@")
  # Hooks need the secrets, which another job removes once it sees this one's end.
  if may_fire_hooks; then
    trap 'record_state "${end[@]}"; terminate' TERM
    fire_hooks down
    await_hooks
  fi
  record_state "$@"
  tell "${1%%_*}"
  [[ -n ${pool:-} ]] || notify_of_end "$launch" list_states
  if [[ -z ${pool:-} && -e ${secrets[-1]} ]] && { [[ $1 != SUCCEEDED && -n $in_series ]] || is_last; }; then rm -f "${secrets[@]}"; fi
  [[ $1 == SUCCEEDED ]] && exit 0
  exit "$((${2/-/1} ? ${2/-/1} : 1))"
}

primaries_ended() {
  local other
  for other in $primaries; do
    state_of "$member.$other"
    is_final "$state" || return
    [[ $state == SUCCEEDED ]] || outlast=0
  done
}

# A primary task that Slurm killed leaves no final state, so Slurm is asked too, but seldom.
follow_primaries() {
  local round=0 names ids file
  until primaries_ended; do
    sleep 2
    kill -0 "$driver" 2>/dev/null || return
    ((++round % 30 == 0)) || continue
    # By id too, since a job can be renamed.
    names=$(squeue --noheader --user="$UID" --format='%j %A ') || continue
    can_list "$launch/slurm" || continue
    ids=$(for file in $primaries; do cat "$launch"/slurm/*-"${launch##*-}-$file"-????.id; done 2>/dev/null | grep -oE '^[0-9]+' | paste -sd'|')
    grep -qE -- "-${launch##*-}-(${primaries// /|})-| (${ids:-none}) $" <<<"$names" || break
  done
  sleep "$outlast"
  echo cancel >&3
}

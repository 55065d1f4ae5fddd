# shellcheck shell=bash
# A pool's worker: a managed job whose `run` is the dispatcher. It ends when it has no more work, and has Slurm
# requeue it when it loses its nodes early. Its name, $me, is WORKER.ATTEMPT.REQUEUES.SLURM_ID.NODE.
on_begun=join_pool on_phase=note_ready on_request=take_pool_request on_attempt=serve_pool on_workers_gone=leave_pool

# How the dispatcher may fail.
LANE_LOST=70 NO_FILES=74 BAD_NODE=75

join_pool() {
  me=$TOW_MANAGED.$attempt.$restarts.$self.$SLURMD_NODENAME all_launches=${launch%/*} size_file=$launch/size
  minute=$((${TOW_RUNNER_MINUTE:-60} < 6 ? 6 : ${TOW_RUNNER_MINUTE:-60})) is_allowed=1 is_kept='' fenced='' lookouts=()
  mkdir -p "$pool"/{queue,workers,lanes,failing} || fail_without_files
  is_wanted || retire
  echo 0 >"$pool/workers/$me" || fail_without_files
  joined=1
  keep_lease &
  lookouts+=($!)
  watch_peers &
  lookouts+=($!)
  disown "${lookouts[@]}"
}

is_wanted() {
  read_size
  [[ -n $is_allowed ]] && { [[ -n $is_kept ]] || await_work; }
}

# Fails if the queue is empty, and no worker has died with claims.
await_work() {
  local queued since=$SECONDS whom=all
  while ((SECONDS - since < minute * 5)); do
    if list_queue; then
      ((${#queued[@]} == 0)) || return 0
      # By then the living have shown it, so a Slurm that does not answer keeps no idle worker.
      ((SECONDS - since <= minute / 2)) || whom=silent
      if look_at_peers $whom && list_queue; then
        ((${#queued[@]} == 0)) || return 0
        ((${#dead_since[@]})) || return
      fi
    fi
    # This slot is too short to find out, so the next one does.
    [[ -z $paused ]] || return 0
    pause $((minute / 12 + 1))
  done
  false
}

# The last worker of a sweep takes the secrets away, and tells of its end.
retire() {
  local left queued
  leave_pool
  left=("$pool"/workers/[0-9]*)
  if [[ -n $sweep && ${left[0]} == *'*' ]] && list_queue && ((${#queued[@]} == 0)) && ! may_fire_hooks; then
    rm -f {"$launch","$all_launches/$sweep"}/jobs/0/secrets-*
  fi
  [[ -z $sweep || ${left[0]} != *'*' ]] || notify_of_end "$all_launches/$sweep" list_journals
  finish SUCCEEDED 0 exit
}

note_ready() {
  [[ $2 != run || -n ${ready_at:-} ]] || printf -v ready_at '%(%s)T' -1
  record_phase "$@"
}

take_pool_request() {
  case $1 in
    fence) fenced=1 && tell_workers kill 1 ;;
    pause) put_off "slot_ends $((grace > 20 ? grace - 10 : grace * 2 / 3)) $3" ;;
    slot_ends) take_request pause "${@:2}" ;;
    *) take_request "$@" ;;
  esac
}

# put_off REQUEST: until the grace period begins. Slurm warns up to a minute early, which may be most of a short slot.
put_off() {
  local ends early=0
  ends=$(SLURM_TIME_FORMAT=%s timeout 2 squeue --noheader --jobs="$self" --format=%e 2>/dev/null)
  [[ $ends != [0-9]* ]] || early=$((ends - grace - $(date +%s)))
  { ((early <= 0 || early > 90)) || sleep "$early"; echo "$1" >&3; } &
}

# Runs `setup`, unless it has passed, and then the dispatcher. Returns success if more work came just as that ended.
serve_pool() {
  { load_job 1 && describe_worker >"$job/worker"; } || fail_without_files
  [[ -z $set_up ]] || job_setup=-
  [[ -n $paused$fenced ]] || run_alone 1
  outcome=${outcome%% *} ended_by='' workers_were=$workers_are
  [[ -z ${interrupted:-} ]] || exit 143
  if [[ -n $fenced ]]; then
    note "it could reach neither shared storage nor Slurm, so its jobs were ended"
    leave_pool
    until is_current; do (($? == 2)) && pause 5 || exit 1; done
    requeue "it starts anew" node_failure
  elif [[ $outcome == SUCCEEDED && -z $paused ]]; then
    is_wanted || retire
    return 0
  fi
  find_cause
  [[ -z $paused ]] || cause=timeout
  ended_by=$cause
  leave_pool
  [[ -z ${interrupted:-} ]] || exit 143
  case $ended_by in
    timeout)
      [[ -n $set_up || $job_setup == - ]] || finish FAILED_SETUP - timeout
      is_wanted || retire
      requeue "it nears its time limit, and goes on in a new slot" timeout
      ;;
    preempted) requeue "it was preempted" preempted ;;
    ?*) pause 600; exit 143 ;;
  esac
  ! ran_out_of_memory 1 || job_cause=out_of_memory
  [[ $outcome != FAILED_SETUP ]] || finish FAILED_SETUP "$code" "${job_cause:-exit}"
  [[ $code != "$BAD_NODE" ]] || finish FAILED - bad_node
  [[ $code != "$NO_FILES" ]] || finish FAILED - no_files
  ((restarts < 100)) || finish FAILED - no_workers
  requeue "what runs its jobs was killed, and with it those jobs" no_workers
}

# Prints the variables that the dispatcher starts with.
describe_worker() {
  local gpus=$gpus_per_node names_gpus=$gres memory=${SLURM_MEM_PER_NODE:-0} warnings=$TOW_WARNINGS port=$((20000 + SLURM_JOB_ID * 101 % 11000))
  ((memory)) || memory=$((${SLURM_MEM_PER_CPU:-0} * cpus + ${SLURM_MEM_PER_GPU:-0} * gpus))
  local name sent=$TOW_SNAPSHOT/home/sky_workdir
  for name in me pool sent all_launches size_file minute gpus names_gpus cpus memory warnings port TOW_CGROUP LANE_LOST NO_FILES BAD_NODE; do
    printf '%s=%q\n' "$name" "${!name}"
  done
}

# Ends all that runs here, and gives the claims back. Slurm's KILL may cut it short, and then another worker does that.
leave_pool() {
  local cause=${ended_by:-}
  [[ -n ${joined:-} ]] || return 0
  joined=
  [[ -n $cause ]] || logged_cause
  # Where Slurm cancels what it preempts, nothing else would bring a new worker while the laptop is away.
  [[ $cause != preempted || -n ${ended_by:-} ]] || timeout 2 scontrol requeue "$self" 2>/dev/null
  # A hook still needs the worker.
  if may_fire_hooks; then tell_workers kill 1 && sleep 1; else stop_workers; fi
  # A worker that was killed has left the end of its jobs to a process that looks once a second.
  [[ ${workers_were:-} != lost ]] || sleep 2
  hand_back "$me" "${cause/unknown/no_workers}"
  kill -KILL "${lookouts[@]}" 2>/dev/null
  note_shared_writes
  rm -rf "$job/template"
  # What is still as it was copied is in the snapshot too, and a pool may start many workers in its life.
  may_fire_hooks || find "$dir/home/sky_workdir" -mindepth 1 \( -type f ! -cnewer "$dir/.copied-${TOW_SNAPSHOT##*/}" -o -type d -empty \) -delete 2>/dev/null
}

# Tells of a file that was written below a directory that the members share, where they would overwrite each other's.
note_shared_writes() {
  local path
  [[ -e $job/options.sh && $job/options.sh -nt $job/worker && ! -e $pool/wrote ]] || return 0
  path=$(find "$TOW_WORKDIR" -mindepth 1 \( -name '.*' -o -name __pycache__ -o -name '*.log' -o -name '*.out' \) -prune -o \
    -type f -newer "$job/options.sh" -printf %P -quit 2>/dev/null)
  [[ -z $path ]] || echo "$path" >"$pool/wrote"
}

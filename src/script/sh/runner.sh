# shellcheck shell=bash
# The runner starts the jobs that are put in $hold/jobs, so they need nobody to be connected.

# The copy on this node's own disk is the one that `tail -f` can follow without polling.
journal() {
  local line
  printf -v line '%(%s)T %s' -1 "$*"
  echo "$line" >>"$hold/events" || : >"$run/journal-behind"
  echo "$line" >>"$run/events"
}

# What holds the start up, for whoever is watching.
# shellcheck disable=SC2317
report() { printf '%(%s)T progress %s\n' -1 "$*" >>"$run/events"; }

phase_began() {
  if [[ $1 == setup ]]; then journal job "$id" SETTING_UP; else journal job "$id" RUNNING; fi
}

no_scratch() { exit 1; }
setup_ended() { echo "set-up $id" >&3; }

accept() {
  [[ -z ${seen[$1]} ]] || return 0
  seen[$1]=1
  journal job "$1" PENDING
  waiting[$1]=1
  [[ ! -e $hold/jobs/$1/cancelled ]] || cancel "$1"
}

# Takes the jobs that were written while the allocation was queued. It is tried until it works.
accept_written() {
  local path paths=("$hold"/jobs/[0-9]*)
  [[ -d ${paths[0]} ]] || can_list "$hold/jobs" 2>/dev/null || return 0
  has_listed=1
  for path in "${paths[@]}"; do
    [[ ${path##*/} == *[!0-9]* ]] || accept "${path##*/}"
  done
}

cancel() {
  if [[ -n ${waiting[$1]} ]]; then
    unset 'waiting[$1]'
    close_job "$1" CANCELLED
  elif [[ -n ${held[$1]} ]]; then
    echo 'tow cancel' 1<>"$run/inbox-$1"
  fi
}

close_job() {
  [[ ! -e $hold/jobs/$1/secrets ]] || rm -f "$hold/jobs/$1/secrets"
  journal job "$1" "$2"
}

# Jobs that name GPUs start strictly in order, because Slurm's own queue of steps starves small
# ones. Other jobs share the nodes and start at once. All wait for a setup in progress.
schedule() {
  local id index blocked='' chosen loaded
  for id in "${!waiting[@]}"; do
    [[ -z $setting_up$ending ]] || return 0
    load_job "$id" 2>/dev/null
    loaded=$?
    # A job that cannot be read just now keeps its turn, and is tried again at the next tick.
    ((loaded != 2)) || { [[ -d $hold/jobs ]] && is_absent "$hold/jobs/$id/needs"; } || return 0
    if ((loaded)) || [[ -e $hold/jobs/$id/cancelled ]]; then
      unset 'waiting[id]'
      if ((loaded)); then close_job "$id" FAILED_DRIVER; else close_job "$id" CANCELLED; fi
      continue
    fi
    chosen=()
    for index in "${!nodes[@]}"; do
      if ((${#chosen[@]} < job_nodes && free_gpus[index] >= job_gpus && free_cores[index] >= job_cores)); then
        chosen+=("$index")
      fi
    done
    [[ -z $job_hosts || -n $job_whole ]] || read -ra chosen <<<"$job_hosts"
    if ((job_gpus)) && [[ -n $blocked || ${#chosen[@]} -lt $job_nodes ]]; then
      blocked=1
      continue
    fi
    unset 'waiting[id]'
    restore_files
    [[ -n ${TOW_CONTAINER:-} ]] || copy_logins
    held[id]="$job_gpus $job_cores ${chosen[*]}"
    [[ -z $job_whole ]] || spread_ranks
    reserve "$id" -1
    [[ -z $job_setup ]] || setting_up=$id
    [[ -p $run/inbox-$id && -p $run/gate-$id ]] || mkfifo "$run"/{inbox,gate}-"$id" 2>/dev/null
    exec 4<>"$run/inbox-$id"
    {
      run_job "$id" "${chosen[@]}"
      judge_end
      echo "ended $id $outcome" >&3
    } &
    exec 4>&-
  done
}

# Turns `chosen` from a job's nodes into the node of each of its ranks.
spread_ranks() {
  local index own=("${chosen[@]}")
  chosen=()
  for index in $job_hosts; do chosen+=("${own[index]}"); done
}

# After run_job: a job that Slurm has told to stop has not succeeded, however it exits.
judge_end() {
  [[ $outcome != CANCELLED* ]] || return 0
  if [[ -n $signalled ]] && find_cause; then
    [[ $outcome != SUCCEEDED* ]] || outcome="FAILED - ${outcome#* * }"
    echo 'ending 1' >&3
  elif [[ $outcome != SUCCEEDED* ]] && ran_out_of_memory "$id"; then
    cause=out_of_memory
  else
    return 0
  fi
  journal cause "$id" "$cause"
}

# put_back ID OUTCOME: a job that could not begin because Slurm is taking the nodes waits for the next.
put_back() {
  [[ $2 == FAILED_DRIVER* && ! -e $hold/jobs/$1/ranks ]] || return
  [[ $(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%T) =~ ^(COMPLETING|PENDING|REQUEUED)$ ]] || return
  rm -f "$hold/jobs/$1"/*.log
  waiting[$1]=1 ending=$((SECONDS + 30))
}

# reserve ID SIGN: takes (-1) or gives back (1) what a job holds.
reserve() {
  local index gpus share indexes
  read -r gpus share indexes <<<"${held[$1]}"
  for index in $indexes; do
    free_gpus[index]=$((free_gpus[index] + $2 * gpus))
    free_cores[index]=$((free_cores[index] + $2 * share))
  done
}

serve() {
  local request id outcome index setting_up='' ending='' draining='' has_listed='' autostop_unread='' idle_minutes=0 idle_ending='' idle_unless=''
  local -a seen=() waiting=() held=() free_gpus=() free_cores=() session_hosts=()
  for index in "${!nodes[@]}"; do
    free_gpus[index]=$gpus_per_node
    free_cores[index]=$cores
  done
  ((${SLURM_RESTART_COUNT:-0} == 0)) || take_up_again
  accept_written
  journal up "${nodes[*]}" / "${addresses[*]}"
  read_autostop
  tick &
  schedule
  while read -r -u 3 request id outcome; do
    [[ $id =~ ^[1-9][0-9]*$ ]] || continue
    case $request in
      submit) accept "$id" ;;
      cancel) accept "$id" && cancel "$id" ;;
      set-up) setting_up= ;;
      ending) ending=$((SECONDS + 30)) ;;
      stop) return ;;
      drain) draining=1 ;;
      sessions) restore_files; serve_sessions $((id - 1)) ;;
      autostop) read_autostop ;;
      active) [[ $idle_unless != jobs_and_ssh ]] || note_busy ;;
      tick)
        [[ -n $has_listed ]] || accept_written
        [[ -z $autostop_unread ]] || read_autostop
        # A time limit may be extended, and a warning may have been only that.
        if [[ -n $ending ]] && ((SECONDS >= ending)); then
          if signalled=1 find_cause; then ending=$((SECONDS + 30)); else ending=; fi
        fi
        restore_files
        check_idle
        ;;
      ended)
        reserve "$id" 1
        unset 'held[id]'
        put_back "$id" "$outcome" || close_job "$id" "$outcome"
        # The next job need not wait for its FIFOs.
        { rm -f "$run"/{inbox,gate}-"$id"; mkfifo "$run"/{inbox,gate}-$((id + 1)); } 2>/dev/null &
        [[ $idle_unless == none ]] || note_busy
        ;;
    esac
    if [[ -z $draining ]]; then schedule; elif ((${#held[@]} == 0)); then return; fi
  done
}

# Slurm has sent the jobs TERM too. They would be killed with this script, so it stays for as long as it may.
# Only open descriptors are used: a site may have removed the job's private /tmp by now.
# shellcheck disable=SC2317
let_jobs_end() {
  trap '' TERM
  echo 'drain 1' >&3
  { sleep 1; find_patience; sleep $((patience - 1)); kill "$holder"; } &
  wait "$holder"
  exit 143
}

hold_nodes() {
  local holder
  log_files=1
  # srun fails in a directory that a purge has removed.
  cd / || exit
  mkfifo "$run/requests" || exit
  exec 3<>"$run/requests"
  : >"$run/events"
  remember_files
  journal runner $$ "$run"
  start_up
  sleep infinity &
  holder=$!
  [[ -z $TOW_CGROUP ]] || trap let_jobs_end TERM
  # Nodes that can run no job are given back.
  {
    (serve)
    kill "$holder"
  } &
  wait "$holder"
}

# shellcheck shell=bash
# Ending an allocation, and taking up again after Slurm has requeued it.

# While it cannot be read, the last setting holds.
read_autostop() {
  local line
  autostop_unread=
  if read -r line 2>/dev/null <"$hold/autostop"; then
    read -r idle_minutes idle_ending idle_unless <<<"$line"
  elif [[ -e $hold/autostop || ! -d $hold ]] || ! is_absent "$hold/autostop"; then
    autostop_unread=1
    return
  fi
  note_busy
}

note_busy() {
  busy_at=$SECONDS
  printf '%(%s)T busy\n' -1 >&4
}

# note_gpu_use NODE USE...: one that cannot be read may be at work.
note_gpu_use() {
  local use
  idle_nodes[$1]=1
  for use in "${@:2}"; do [[ $use == [0-4] ]] || unset "idle_nodes[$1]"; done
  [[ $idle_unless == gpus && -z ${idle_nodes[$1]} ]] || return 0
  note_busy
  [[ "$* " != *' - '* || -n ${warned_of_gpus:-} ]] || { warned_of_gpus=1 && warn "a GPU cannot be read, so autostop takes it as busy"; }
}

check_idle() {
  [[ $idle_unless == none ]] || ((${#live_jobs[@]} + ${#waiting[@]} == 0)) || busy_at=$SECONDS
  [[ $idle_unless != gpus ]] || ((gpus_per_node == 0 || ${#idle_nodes[@]} == ${#nodes[@]})) || busy_at=$SECONDS
  ((idle_minutes > 0 && SECONDS - busy_at >= idle_minutes * ${TOW_RUNNER_MINUTE:-60})) || return 0
  leave "$idle_ending" "$idle_minutes"
}

# leave stop|down IDLE_MINUTES: runs the hooks, finishes the uploads, and gives the nodes back. 0 minutes means that the user asked.
leave() {
  [[ -z $leaving ]] || return 0
  leaving=1
  fire_hooks "$1"
  await_hooks
  "${on_wind_up:-:}"
  journal ending "$1" "$2"
  echo "$1" >"$hold/released"
  may_give_back=1
  give_back
}

# Through Slurm, so that every step gets its TERM. A controller that does not answer is asked again at the next tick.
give_back() { [[ -z $may_give_back ]] || ! scancel "$SLURM_JOB_ID" || may_give_back=; }

# No job runs twice: those that had begun are closed. Sets `last_setup` to the job that the new nodes need again.
take_up_again() {
  local kind id state cause='' why='' journal tries=60
  local -a states=()
  : >"$hold/restart-$SLURM_RESTART_COUNT"
  # Nodes on which it is not known what has run are given back.
  until journal=$(<"$hold/events"); do
    ((tries--)) && sleep 5 || exit
  done
  while read -r _ kind id state _; do
    [[ $kind == job ]] || continue
    states[id]=$state
    [[ $state != SETTING_UP ]] || last_setup=$id
  done <<<"$journal"
  grep -E '^[0-9]* (job|cause) ' <<<"$journal" >&4
  case $(head -c "$log_start" "$own_log" | grep -F '*** JOB ' | tail -n 1) in
    *PREEMPTION*) cause=preempted why=', as it was preempted' ;;
    *'NODE FAILURE'*) cause=node_failure why=', as a node failed' ;;
  esac
  for id in "${!states[@]}"; do
    # The journal may lack a line that could not be written.
    [[ ${states[id]} != PENDING ]] || ! has_begun "$id" || states[id]=RUNNING
    [[ ${states[id]} != PENDING ]] || continue
    seen+=(["$id"]=1)
    [[ ${states[id]} == SETTING_UP || ${states[id]} == RUNNING ]] || continue
    [[ -z $cause ]] || journal cause "$id" "$cause"
    close_job "$id" FAILED_DRIVER
  done
  journal warning "Slurm requeued it$why; jobs that were running then have ended"
}

# repeat_setup WHERE
repeat_setup() {
  local on_phase=: on_job_end=: job_again=1
  load_job "$last_setup" || return 0
  report_progress "running the setup of job $last_setup on the new nodes"
  echo "tow: setup runs again, $1" >>"$hold/jobs/$last_setup/setup-0.log"
  job_run=-
  run_alone "$last_setup"
  [[ $code == 0 ]] || journal warning "its setup failed on the new nodes; see the log of job $last_setup"
}

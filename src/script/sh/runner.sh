# shellcheck shell=bash
# The runner starts the jobs that are put in $hold/jobs, so they need nobody to be connected.
#
# Its inbox, on descriptor 3, is the FIFO $run/requests. It writes its journal to $hold/events, and on
# descriptor 4 to $run/events. script/protocol has the lines of both.
on_request=serve_request on_phase=journal_phase on_setup_end=end_setup on_job_end=judge_end on_sample=note_gpu_use
# shellcheck disable=SC2034 # Some of these are for the host alone, and some for containers.
on_progress=report_progress on_warning=warn on_abandoned=let_go on_no_files=fail on_no_buckets=fail on_no_scratch=fail on_no_container=fail on_no_workers=fail session_tools=(bash script sftp-server)

# The copy on this node's own disk is the one that `tail -f` can follow without polling.
journal() {
  local line
  printf -v line '%(%s)T %s' -1 "$*"
  echo "$line" >>"$hold/events" || journal_is_behind=1
  echo "$line" >&4
}

# What holds the start up, for whoever is watching.
report_progress() { printf '%(%s)T progress %s\n' -1 "$*" >&4; }

warn() { journal warning "$1"; }

journal_phase() {
  if [[ $2 == setup ]]; then last_setup=$1 && journal job "$1" SETTING_UP; else journal job "$1" RUNNING; fi
}

end_setup() { [[ $setting_up != "$1" ]] || setting_up=; }

# A job that Slurm has told to stop has not succeeded, however it exits.
judge_end() {
  local cause=''
  end_setup "$1"
  reserve "$1"
  unset "held[$1]"
  [[ $idle_unless == none ]] || note_busy
  if [[ $outcome == CANCELLED* ]]; then
    :
  elif [[ -n $signalled || $outcome == FAILED_DRIVER* ]] && find_cause; then
    ending=$((SECONDS + 30))
    # One that could not begin waits for the next nodes.
    [[ $outcome != FAILED_DRIVER* ]] || has_begun "$1" || { rm -f "$hold/jobs/$1"/*.log && return; }
    [[ $outcome != SUCCEEDED* ]] || outcome="FAILED - ${outcome#* * }"
  elif [[ -n $job_cause ]]; then
    cause=$job_cause
  elif [[ $outcome != SUCCEEDED* ]] && ran_out_of_memory "$1"; then
    cause=out_of_memory
  elif [[ $outcome == FAILED_DRIVER* ]] && { [[ $workers_are == lost ]] || has_silent_node; }; then
    cause=no_workers
  fi
  [[ -z $cause ]] || journal cause "$1" "$cause"
  close_job "$1" "$outcome"
  # The batch script may have removed it for good.
  [[ -n $leaving ]] || restore_scratch
}

serve_request() {
  case $1 in
    submit | cancel | sessions) [[ $2 =~ ^[1-9][0-9]{0,9}$ ]] || return 0 ;;&
    submit) accept "$2" ;;
    cancel) accept "$2" && cancel "$2" ;;
    sessions)
      restore_files
      tell_workers sessions $(($2 - 1))
      [[ -z ${allocation:-} || ~/.towline/at/$allocation -ef $TOW_WORKDIR ]] ||
        { mkdir -p ~/.towline/at && ln -sfn "$TOW_WORKDIR" ~/.towline/at/"$allocation"; } 2>/dev/null
      ;;
    autostop) read_autostop ;;
    breakpoint) journal "$@" ;;
    stop_nodes) leave stop 0 ;;
    release_nodes) leave down 0 ;;
    active) [[ $idle_unless != jobs_and_ssh && $idle_unless != gpus ]] || note_busy ;;
    ending) ending=$((SECONDS + 30)) ;;
    # Each node tells of it, and Slurm is asked once.
    signalled) [[ $2 != TERM || -n $ending ]] || ((SECONDS - ${asked_at:--9} < 2)) || signalled=TERM check_ending ;;
    drain) draining=1 ;;
    stop) exit ;;
    tick)
      [[ -n $has_listed ]] || accept_written
      [[ -z $autostop_unread ]] || read_autostop
      [[ -z $ending ]] || ((SECONDS < ending)) || signalled=1 check_ending
      restore_scratch
      restore_files
      if [[ -n $leaving ]]; then give_back; elif [[ -n $is_up ]]; then check_idle; fi
      ;;
  esac
}

# No job starts while `ending` is set. A time limit may be extended, and a warning may have been only that.
check_ending() {
  local cause
  ending=
  ! find_cause || ending=$((SECONDS + 30))
  asked_at=$SECONDS
}

serve() {
  local ending='' leaving='' may_give_back='' draining='' is_up='' has_listed='' last_setup='' autostop_unread='' idle_minutes=0 idle_ending='' idle_unless=''
  local idle_nodes=()
  at_exit stop_serving
  ((${SLURM_RESTART_COUNT:-0} == 0)) || take_up_again
  start_ticking
  start_nodes
  [[ -z $last_setup ]] || repeat_setup 'on the nodes that came after a requeue'
  accept_written
  journal up "${nodes[*]}" / "${addresses[*]}"
  is_up=1
  read_autostop
  until [[ -n $draining && ${#live_jobs[@]} == 0 ]]; do
    [[ -n $draining$ending$leaving ]] || { mend_workers && schedule; }
    next_event
  done
}

stop_serving() {
  leaving=1
  leave_workers
}

mend_workers() {
  [[ $workers_are == lost ]] || { ((${#live_jobs[@]} == 0)) && has_silent_node; } || return 0
  signalled='' check_ending
  [[ -z $ending ]] || return
  journal warning "a node's worker was lost, and with it the jobs and sessions of that time"
  restore_files
  restart_workers set_up_anew || exit
}

set_up_anew() {
  journal warning "a node's worker was lost, and with it the jobs and sessions of that time, and the containers' own files"
  [[ -z $last_setup ]] || repeat_setup 'in the containers that came after the loss of a worker'
}

# Slurm has sent the jobs TERM too. They would be killed with this script, so it stays for as long as it may.
let_jobs_end() {
  trap '' TERM
  echo drain >&3
  { sleep 1; find_patience; sleep $((patience - 1)); let_go; } &
  wait "$holder"
  exit 143
}

let_go() { kill "$holder" 2>/dev/null; }

# Whatever becomes of the runner, the nodes are given back when the holder ends.
hold_nodes() {
  export TOW_LOG_FILES=1
  # srun fails in a directory that a purge has removed.
  cd / || exit
  mkfifo "$run/requests" || exit
  exec 3<>"$run/requests" 4>>"$run/events"
  remember_files
  journal runner $$ "$run"
  start_up
  # A job's `pkill sleep` must not end it.
  (
    trap 'kill $!; exit' TERM
    while :; do sleep infinity & wait; done
  ) 2>/dev/null &
  holder=$!
  [[ -z $TOW_CGROUP ]] || trap let_jobs_end TERM
  {
    trap : TERM
    (serve)
    let_go
  } &
  runner=$!
  wait "$holder"
}

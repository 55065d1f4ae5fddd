# shellcheck shell=bash disable=SC2004
# The last part of worker.sh. A node's worker starts every job's ranks and the
# session host there. It is one task of a step that lasts as long as the Slurm job.
#
# stdin has the head's requests and stdout the worker's reports; workers.sh lists both. Descriptor 3
# is the worker's inbox, in which those requests meet its own children's news. Its loop touches no
# ordinary file, so that neither shared storage nor a job that empties /tmp can stop it.

work() {
  local kind id rest name quiet=0 ticked_at=0 sized_at=0 flusher='' session_host='' ticker
  set_up || exit
  { [[ -n ${TOW_LAUNCH:-} ]] && open_named_inbox; } 2>/dev/null || exec 3<> <(:)
  (outlast_signals && while read -r rest; do echo "$rest" >&3; done; echo quit >&3) <&0 &>/dev/null &
  ticker=$(set -m; tick &>/dev/null & echo $!)
  for name in $TOW_SIGNALS TERM; do
    # shellcheck disable=SC2064
    trap "echo 'signal $name' >&3" "$name"
  done
  echo "ready $node $lacks"
  sample_node </dev/null &>/dev/null &
  [[ -n ${TOW_LAUNCH:-} ]] || watch_breakpoints </dev/null &>/dev/null &
  # shellcheck disable=SC2086
  while read -r -u 3 kind id rest; do
    [[ -e /dev/null ]] || explain_lost_files
    case $kind in
      start) start_ranks "$id" $rest ;;
      stop) stop_ranks "$id" $rest ;;
      finish) finish_ranks "$id" $rest ;;
      kill) kill_marked "$id" ;;
      sessions) ((id != node)) || serve_sessions $rest ;;
      hook) start_hooks "$id" $rest ;;
      examine) examine "$id" $rest </dev/null & ;;
      dump_stacks) dump_stacks "$id" </dev/null & ;;
      sampled) echo "sampled $node $id $rest" ;;
      breakpoint) echo "breakpoint $node $id $rest" ;;
      ping) quiet=0 && echo "alive $node" ;;
      quit) break ;;
      started) rank_started "$id" $rest ;;
      exited) rank_exited "$id" $rest ;;
      closed) [[ -z ${first_pid[$id]} || $rest != "${first_pid[$id]}" ]] || log_closed "$id" ;;
      signal) pass_signal "$id" ;;
      tick)
        # They pile up during a suspension.
        ((SECONDS != ticked_at)) || continue
        ticked_at=$SECONDS
        keep_time
        start_due_hooks
        # With no runner and no job, the nodes are of no use.
        ((++quiet < ${TOW_RUNNER_SILENCE:-1800} || ${#first_pid[@]})) || { echo abandoned && break; }
        ;;
    esac
  done
  outlast_signals
  # bash would report each child that is killed.
  exec 2>/dev/null
  kill_marked ''
  # shellcheck disable=SC2046
  kill -KILL "$ticker" $(jobs -p)
  [[ -n ${TOW_CONTAINER:-} ]] || rm -rf --one-file-system "$TOW_SCRATCH"
  exit 0
}

# Sets this worker's `node`, the command `enter` that leads into its container unless it is in there
# already, and `lacks` if that container must be started again.
set_up() {
  local IFS=' '
  # shellcheck disable=SC2206
  nodes=($TOW_NODE_NAMES) addresses=($TOW_ADDRESSES) enter=() lacks='' session_dir=$TOW_SCRATCH/$SLURMD_NODENAME/door
  for node in "${!nodes[@]}"; do [[ ${nodes[node]} != "$SLURMD_NODENAME" ]] || break; done
  unset TOW_NODE_NAMES TOW_ADDRESSES TOW_WORKER
  find_memory_events </proc/self/cgroup
  if [[ -n ${TOW_CONTAINER:-} ]]; then
    [[ -z ${TOW_APPTAINER:-} ]] || enter=(bash "${session_dir%/*}/enter")
    [[ -z ${TOW_CAPABILITIES:-} || -n ${NVIDIA_DRIVER_CAPABILITIES:-} ]] || lacks=capabilities
    session_dir=/.towline/$SLURMD_NODENAME/door
    "${enter[@]}" sh "$TOW_HOLD/prepare_container.sh" </dev/null >&2 || return
    unset TOW_CAPABILITIES TOW_LOGINS ENROOT_CONFIG_PATH
  else
    [[ -z ${TOW_NODE_DIRS:-} ]] || ((node == 0)) || use_own_dir "$TOW_NODE_DIRS/$node"
    [[ -z ${TOW_PYTHON_IS_LOCAL:-} ]] || { share_scratch "$TOW_SCRATCH" && sh "$TOW_HOLD/python.sh"; }
  fi
}

# Slurm removes a job's private /tmp as soon as the job is ending. Most of what the worker tries after that would only complain.
explain_lost_files() {
  echo "tow: the container's files are gone, so no hook or new program can run; enroot may keep them in the job's private /tmp" >&2
  exec 2>&-
}

# Sets `door` to the sessions' directory as this worker sees it, which may be from outside the container.
find_door() { if ((${#enter[@]})); then door=$TOW_SCRATCH/$SLURMD_NODENAME/door; else door=$session_dir; fi; }

# A managed job has no runner to ask for sessions, so a relay on this node writes that request here.
open_named_inbox() {
  local door
  find_door
  [[ -n ${TOW_CONTAINER:-} ]] || share_scratch "$TOW_SCRATCH" || return
  (umask 077 && mkdir -p "$door" && rm -f "$door/inbox" && mkfifo "$door/inbox") && exec 3<>"$door/inbox" && [[ -p /dev/fd/3 ]]
}

use_own_dir() {
  export TOW_WORKDIR=$1/home/sky_workdir TOW_PRIVATE_HOME=${TOW_PRIVATE_HOME:+$1/home}
  [[ -z ${TOW_PYTHON:-} || -n ${TOW_PYTHON_IS_LOCAL:-} ]] || { TOW_PYTHON=$1/python && sh "$TOW_HOLD/python.sh"; }
}

# shellcheck disable=SC2086
outlast_signals() { trap '' $TOW_SIGNALS TERM; }

# It is not the worker's child, so that it lives to end the jobs of a worker that was killed. Without
# cgroups, Slurm would lose sight of them.
tick() {
  outlast_signals
  exec 4<> <(:)
  while read -r -t 1 -u 4 _ || kill -0 $$; do echo tick >&3; done
  kill_marked ''
}

keep_time() {
  local id log
  ((${#first_pid[@]})) || return 0
  note_memory_kills
  for id in "${!parents[@]}"; do check_parents "$id"; done
  for id in "${!kill_at[@]}"; do ((SECONDS < kill_at[$id])) || kill_marked "$id"; done
  for id in "${!finish_by[@]}"; do ((SECONDS < finish_by[$id])) || report_finished "$id"; done
  # NFS keeps what was written on this host for half a minute, unless someone here asks for the file's time.
  kill -0 "$flusher" 2>/dev/null && return
  for id in "${!logs[@]}"; do
    for log in ${logs[$id]}; do [[ -s $TOW_HOLD/jobs/$id/$log ]]; done
    # shellcheck disable=SC2046,SC2086
    [[ -z ${TOW_TELLS_SIZES:-} ]] || ((SECONDS < sized_at + 2)) || echo logged "$node" $(cd "$TOW_HOLD/jobs/$id" && stat -c %s ${logs[$id]})
  done 2>/dev/null &
  flusher=$!
  ((SECONDS < sized_at + 2)) || sized_at=$SECONDS
}

pass_signal() {
  local id
  echo "signalled $1"
  [[ $1 != TERM ]] || { has_had_term=1 && start_due_hooks; }
  for id in "${!first_pid[@]}"; do
    if [[ -n ${TOW_PASS_SIGNALS:-} ]]; then signal_job "$id" "$1"; elif [[ $1 == TERM ]]; then got_term[$id]=1; fi
  done
}

# serve_sessions [brought]: with that word, a relay has brought the script. A job may have removed the session host's directory.
serve_sessions() {
  local bash=bash script=$TOW_HOLD/sessions.sh
  [[ -z ${1:-} ]] || script=$session_dir/sessions.sh
  kill -0 "$session_host" 2>/dev/null && [[ -n ${TOW_CONTAINER:-} || -p $session_dir/sessions ]] && return
  [[ -z ${TOW_CONTAINER:-} ]] || bash=$session_dir/tools/bash
  set -m
  (
    set_mark 0
    printf -v TOW_IPS '%s\n' "${addresses[@]}"
    export TOW_PHASE=session TOW_RANK=$node TOW_IPS=${TOW_IPS%?} TOW_NODES=${#nodes[@]} TOW_GPUS=$TOW_NODE_GPUS TOW_DOOR=$session_dir
    set_port 0
    exec "${enter[@]}" "$bash" -p "$script"
  ) </dev/null >&2 3>&- &
  session_host=$!
  set +m
  disown
}

work

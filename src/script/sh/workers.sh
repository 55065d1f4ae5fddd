# shellcheck shell=bash
# The head's end of the workers: one lasting task on each node, which forks everything that runs there.
# So a job needs no step of its own, and nothing of the controller.
#
# Descriptor 3 is the head's inbox. The runtime's part gives `group_nodes` and `worker_command`.
# Hooks: `on_request LINE...` gets what is not about workers, and `on_abandoned` runs if nobody reads the inbox any more.
# A runtime may have `on_no_restart`, which mends what kept lost workers from starting again.
#
# Every worker gets each request. A NODE is an index of `nodes`.
#   start ID PHASE RANKS GPUS CPUS AGAIN PLACE...  a PLACE for each of the job's ranks: NODE:GPU_POSITIONS
#   stop ID SIGNAL SECONDS | finish ID keep|end [everyone] | kill ID | sessions NODE [brought] | hook EVENT NODES [after-term] | ping | noted | quit
#   examine ID [gpus] | dump_stacks ID
# These come back:
#   ready NODE [WHAT_IT_LACKS] | alive NODE | signalled SIGNAL | abandoned
#   started ID RANK PID | exited ID RANK CODE [CAUSE] | finished ID NODE | hooked [failed]
#   sampled NODE SECONDS GPU_USE... | logged NODE SIZE... | examined NODE VERDICT | breakpoint NODE THREAD [ID RANK PLACE]

# Sets `workers_are` to up, or fails. A controller that does not answer is waited for.
start_workers() {
  local lacking refused_steps=0
  while :; do
    stop_workers
    lacking=
    launch_workers
    while [[ $workers_are == starting ]]; do next_event; done
    if [[ $workers_are == up ]]; then
      [[ -n $lacking ]] || return 0
      # The image names no capabilities of the driver, and so gets the usual ones.
      export NVIDIA_DRIVER_CAPABILITIES=$TOW_CAPABILITIES
    else
      await_controller || return
    fi
  done
}

# restart_workers COMMAND: runs that if it took new containers.
restart_workers() { start_workers || { "${on_no_restart:-false}" && start_workers && "$1"; }; }

# After an srun has failed: waits if that was for lack of an answer, and otherwise fails too.
await_controller() {
  local log=/proc/$BASHPID/fd/2 last
  last=$(tail -n 3 "$log" 2>/dev/null)
  # A controller that has just started counts nothing on the nodes that it has not heard from yet.
  if [[ ${last##*$'\n'} =~ ^'srun: error: Unable to create step'.*('not available'|'More processors') ]]; then
    ((refused_steps++ < 20))
  else
    grep -qE '^srun: error: (Unable to (confirm|create)|Application launch failed).*(timed out|Unable to contact|Zero Bytes|onnect)' <<<"$last"
  fi || return
  echo "tow: Slurm cannot start a step just now; trying again" >&2
  sleep 3
}

launch_workers() {
  local channel groups
  generation=$((${generation:-0} + 1)) workers_are=starting unready=${#nodes[@]} steps_run=1 channels=() missed_pings=()
  group_nodes
  for _ in "${groups[@]}"; do
    exec {channel}<> <(:)
    channels+=("$channel")
  done
  # Not as a child: without cgroups, Slurm's last TERM would make srun kill jobs that are saving their state.
  keeper=$(set -m; run_worker_steps >&2 & echo $!)
}

# One step for each of `groups`. Steps are not unbuffered, so that the workers' lines come whole.
run_worker_steps() {
  local index command commas
  set +m
  trap '' TERM
  # Not on the command line, where a job's `pkill -f worker`, or one for its own name, would find them.
  export TOW_WORKER=$hold/worker.sh TOW_NODE_NAMES="${nodes[*]}" TOW_ADDRESSES="${addresses[*]}"
  for index in "${!groups[@]}"; do
    worker_command "${groups[index]}"
    commas=${groups[index]//[^,]/}
    {
      # shellcheck disable=SC2016
      srun "${step_options[@]}" --overlap --job-name=tow-tasks --nodelist="${groups[index]}" --nodes=$((${#commas} + 1)) \
        --ntasks=$((${#commas} + 1)) --cpus-per-task="$cpus" --kill-on-bad-exit=1 --wait=0 \
        "${command[@]}" -c '. "$TOW_WORKER"' <&"${channels[index]}" 2>&1 >&3 | watch_step >&2
      echo "lost $generation" >&3
    } &
  done
  wait
  echo "gone $generation" >&3
  # Whoever reads that ends this process.
  timeout --foreground "${TOW_RUNNER_SILENCE:-600}" tail --pid=$$ --follow /dev/null || "$on_abandoned"
}

# Passes on srun's stderr. srun ends a step that has lost a task by asking the controller, once. If that is away, it stays.
watch_step() {
  local line is_broken=''
  # Ranks may write here too.
  [[ -n $TOW_LOG_FILES ]] || exec cat
  while IFS= read -r line || [[ -n $line ]]; do
    printf '%s\n' "$line"
    [[ -z $is_broken && $line == 'srun: error: '*': task'*[0-9]': '* ]] || continue
    is_broken=1
    { sleep 15 && echo "lost $generation" >&3; } &
  done
}

stop_workers() {
  local channel until=$((SECONDS + 5))
  [[ -n ${keeper:-} ]] || return 0
  tell_workers quit
  while [[ -n $steps_run ]] && ((SECONDS < until)); do next_event; done
  # At TERM, srun kills its step.
  [[ -z $steps_run ]] || { kill -TERM -- "-$keeper" && sleep 1; }
  kill -KILL -- "-$keeper"
  for channel in "${channels[@]}"; do exec {channel}>&-; done
  keeper='' channels=()
  workers_lost
} 2>/dev/null

tell_workers() {
  local channel IFS=' '
  for channel in "${channels[@]}"; do echo "$*" >&"$channel"; done
}

# Waits for one line of the inbox, and acts on it.
next_event() {
  # A trap may come here from the middle of a `read` that has an IFS of its own.
  local words IFS=$' \t\n'
  read -r -u 3 -a words || return 0
  set -- "${words[@]}"
  case $1 in
    started | exited | finished) [[ -z ${jobs[$2.places]} ]] || "job_$1" "${@:2}" ;;
    ready)
      lacking+=$3
      [[ $workers_are != starting ]] || ((--unready)) || workers_are=up
      ;;
    alive) missed_pings[$2]=0 ;;
    lost) [[ $2 != "$generation" ]] || workers_lost ;;
    abandoned) workers_lost ;;
    gone) [[ $2 != "$generation" ]] || steps_run= ;;
    sampled) gpus_sampled "${@:2}" ;;
    overdue) stop_job "$2" ;;
    hooked) hooks_ended "$2" ;;
    mounted | uploading | flushed | bucket_lost | mounters_gone) "${on_mounters:-:}" "$@" ;;
    signalled)
      note_signal "$2"
      [[ $2 != TERM ]] || fire_hooks_if_ending
      "$on_request" "$@"
      ;;
    tick) "${on_mounters:-:}" tick; ping_workers && "$on_request" "$@" ;;
    *) "$on_request" "$@" ;;
  esac
}

workers_lost() {
  local index
  workers_are=lost
  for index in "${!nodes[@]}"; do node_lost "$index"; done
}

# An srun whose slurmstepd has died waits for ever, so a worker that misses twelve pings is given up. That
# takes a minute while a job is ending, and otherwise twelve, since a node may only be short of memory.
ping_workers() {
  local index pause=$((${#ending_jobs[@]} ? 4 : ${TOW_RUNNER_SILENCE:-1800} / 30))
  [[ $workers_are == up ]] && ((SECONDS - ${pinged_at:-0} >= pause)) || return 0
  pinged_at=$SECONDS
  for index in "${!nodes[@]}"; do ((missed_pings[index]++ < 12)) || node_lost "$index"; done
  tell_workers ping
}

has_silent_node() {
  local count
  for count in "${missed_pings[@]}"; do ((count <= 12)) || return 0; done
  false
}

# Fills the inbox with a `tick` every five seconds, for as long as this shell lives.
start_ticking() {
  local owner=$BASHPID
  (
    trap '' TERM
    exec 5<> <(:)
    while read -r -t 5 -u 5 _ || kill -0 "$owner"; do echo tick >&3; done
  ) &>/dev/null &
  ticker=$!
  disown
}

leave_workers() {
  # A trap may come here from the middle of a `read` that has an IFS of its own.
  local on_request=: on_mounters=: IFS=$' \t\n'
  fire_hooks_if_ending
  await_hooks
  stop_workers
  [[ -z ${ticker:-} ]] || kill -KILL "$ticker" 2>/dev/null
}

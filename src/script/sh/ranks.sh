# shellcheck shell=bash
# A part of worker.sh: one phase of a job on this node, from its ranks' start to their logs' end.
# Each rank tells the worker's inbox, on descriptor 3, that it has `started`, `exited` and `closed` its log.
# A rank's end is reported without /dev/null, which a container may lose as Slurm ends its job. Its strays are then left to Slurm.

# By job: its first process, the runtime's processes in front of its ranks, each running rank's
# RANK:PARENT, and its logs, of which
# `open_logs` are still being written. `kill_at` and `finish_by` are deadlines.
shopt -s extglob
declare -A first_pid=() fronts=() parents=() logs=() open_logs=() began_at=() got_term=() kill_at=() finish_by=()

# start_ranks ID PHASE RANKS GPUS CPUS AGAIN PLACE...: starts those of RANKS that are on this node.
start_ranks() {
  local id=$1 phase=$2 rank places=("${@:7}") own=()
  for rank in ${3//,/ }; do ((${places[rank]%:*} != node)) || own+=("$rank"); done
  ((${#own[@]})) || return 0
  logs[$id]='' open_logs[$id]=${#own[@]} began_at[$id]=$SECONDS
  for rank in "${own[@]}"; do logs[$id]+=" $phase-$rank.log"; done
  # A kill while no job ran is no job's.
  ((${#first_pid[@]})) || { note_memory_kills; memory_kill_at=-1; }
  run_ranks "${@:4:3}" </dev/null >/dev/null &
  first_pid[$id]=$!
}

run_ranks() {
  # It tells this phase's logs from one that a kept daemon closes late.
  local phase_pid=$BASHPID
  outlast_signals
  describe_job "$@"
  for rank in "${own[@]:1}"; do run_rank "$rank" & done
  run_rank "${own[0]}"
}

# describe_job GPUS CPUS AGAIN: exports what enter.sh needs, by the job's `places`.
describe_job() {
  local place index last='' ips='' count=0 own_gpus='' own_nodes='' others=("${nodes[@]}") IFS=,
  for place in "${places[@]}"; do
    # Several ranks may share a node.
    index=${place%:*}
    [[ $index != "$last" ]] || continue
    last=$index count=$((count + 1)) ips+=$'\n'${addresses[index]} own_nodes+=,${nodes[index]} own_gpus+=" ${nodes[index]}:${place#*:}"
    unset 'others[index]'
  done
  export TOW_JOB=$TOW_HOLD/jobs/$id TOW_PHASE=$phase TOW_IPS=${ips#?} TOW_NODES=$count TOW_GPUS=$TOW_NODE_GPUS
  set_port "$id"
  [[ $3 == - ]] || export TOW_AGAIN=1
  [[ $phase == run && -n ${place#*:} ]] || return 0
  tow_take_gpus "$own_gpus"
  TOW_GPUS=$1
  export SLURM_CPUS_PER_TASK=$2
  # The steps that a job starts must keep to its share.
  (($1 == TOW_NODE_GPUS && count == ${#nodes[@]})) ||
    export TOW_SHARE=$own_gpus TOW_OWN_NODES=${own_nodes#,} TOW_OTHER_NODES="${others[*]}"
}

# set_port ID: one that other jobs on the node are unlikely to have. Sessions count as job 0.
set_port() { export TOW_PORT=$((20000 + (SLURM_JOB_ID * 101 + $1) % 12007)); }

run_rank() {
  local rank=$1 parent=$BASHPID
  exec 4> >(keep_log "$TOW_JOB/$phase-$rank.log"; echo "closed $id $phase_pid" >&3) 2>/dev/null
  # In a process group of its own, for a script that ends with `kill 0`.
  set -m
  TOW_RANK=$rank enter_script "$TOW_JOB/$phase.sh" >&3 2>&4 3>&- 4>&- &
  set +m
  exec 4>&-
  wait $!
  echo "exited $id $rank $?" >&3
}

# enter_script FILE: turns this subshell into the user's script, as a process of the job `id`. Its output goes to stderr.
enter_script() {
  # A runtime may close other descriptors, so the inbox travels as stdout.
  # shellcheck disable=SC2016
  local shell=(bash -c) script='exec 3>&1 1>&2; [ -r "$TOW_HOLD/enter.sh" ] || exit; . "$TOW_HOLD/enter.sh"; . "$0"'
  # shellcheck disable=SC2016
  [[ -z ${TOW_CONTAINER:-} ]] || shell=("${enter[@]}" sh -c 'exec "$(command -v bash || echo sh)" -c "$0" "$1"')
  # shellcheck disable=SC2086
  trap - $TOW_SIGNALS TERM
  set_mark "$id"
  TOW_FRONT="$BASHPID ${parent:-}" exec "${shell[@]}" "$script" "$1"
}

# A full disk does not stop the job, but the log says where it has a gap.
keep_log() {
  local tries=0
  [[ -n ${TOW_LOG_FILES:-} ]] || { cat >&2; return; }
  until cat >>"$1"; do
    (($? != 127)) || { echo 'tow: output is lost, since cat has been removed' >>"$1"; return; }
    until printf '\ntow: output was lost here, since the log could not be written\n' >>"$1"; do
      read -r -t 1 -N 1000000 _ || (($? > 128)) || { ((tries++ < 30)) && sleep 1; } || return
    done
  done 2>/dev/null
}

# rank_started ID RANK PID FRONT PARENT: a runtime's own process may stand in front of the script.
rank_started() {
  [[ -n ${first_pid[$1]} ]] || return 0
  [[ $3 == "$4" ]] || fronts[$1]+=" $4"
  groups[$1]+=" $4" parents[$1]+=" $2:$5"
  echo "started $1 $2 $3"
  # It was not there to be told.
  [[ -z ${kill_at[$1]} ]] || kill -TERM "$3" 2>/dev/null
}

rank_exited() {
  local cause=''
  [[ -n ${first_pid[$1]} ]] || return 0
  parents[$1]=${parents[$1]/ $2:+([0-9])/}
  (($3 == 0)) || ! lacked_memory "${began_at[$1]}" "$3" || cause=out_of_memory
  echo "exited $1 $2 $3 $cause"
  [[ ! $3 =~ ^(137|141|143)$ || -n $cause${kill_at[$1]}${got_term[$1]} ]] || delay_finish "$1"
}

# Slurm signals a step's processes one by one, so what has ended a rank may be about to end this worker. The
# phase stays open for a second, as it would for a log. The exit itself is told at once, since the first to fail is blamed.
delay_finish() {
  open_logs[$1]=$((open_logs[$1] + 1))
  { outlast_signals; read -r -t 1 _ <> <(:); echo "closed $1 ${first_pid[$1]}"; } >&3 2>&- &
}

# A rank whose parent was killed has nobody to tell of its end. One that has told is ahead in the inbox.
check_parents() {
  local entry
  for entry in ${parents[$1]}; do kill -0 "${entry#*:}" 2>&- || echo "exited $1 ${entry%:*} 137" >&3; done
}

# stop_ranks ID SIGNAL SECONDS
stop_ranks() {
  [[ -n ${first_pid[$1]} ]] || return 0
  kill_at[$1]=$((SECONDS + $3))
  signal_job "$1" "$2"
}

# signal_job ID SIGNAL: one that is not a request to end goes only to the programs that handle it,
# and so spares a launcher or a `tee`.
signal_job() {
  local pid number='' marked
  case $2 in
    # Slurm repeats TERM after a grace period, and a program that is saving must not get it twice.
    TERM) [[ -z ${got_term[$1]} ]] && got_term[$1]=1 || return 0 ;;
    HUP | INT | QUIT | ABRT) ;;
    [0-9]*) number=$2 ;;
    *) number=$(kill -l "$2") ;;
  esac
  find_marked "$1"
  for pid in "${marked[@]}"; do
    # A runtime's own process would pass the signal on, so that the script got it twice.
    [[ "${fronts[$1]} " != *" $pid "* ]] || continue
    if [[ -z $number ]] || handles "$pid" "$number"; then kill -"$2" "$pid"; fi
  done 2>/dev/null
}

# finish_ranks ID keep|end [everyone]: all the job's ranks have exited, on every node. Says what becomes
# of the processes that they left running.
finish_ranks() {
  [[ -n ${first_pid[$1]} ]] || { [[ -z ${3:-} ]] || echo "finished $1 $node"; return; }
  local marked=() since=${first_pid[$1]}
  # After a quick phase, only the latest processes can be its own.
  ((SECONDS - began_at[$1] < 2)) && [[ -z ${kill_at[$1]} ]] || since=
  if [[ $2 == keep ]]; then find_marked "$1" "$since"; else kill_marked "$1" "$since"; fi
  # A daemon may hold a log open for good, and so may storage that does not answer.
  finish_by[$1]=$((SECONDS + (${#marked[@]} ? 2 : 35)))
  ((open_logs[$1])) || report_finished "$1"
}

log_closed() {
  open_logs[$1]=$((open_logs[$1] - 1))
  ((open_logs[$1])) || [[ -z ${finish_by[$1]} ]] || report_finished "$1"
}

report_finished() {
  unset {first_pid,fronts,parents,groups,logs,open_logs,began_at,got_term,kill_at,finish_by}"[$1]"
  echo "finished $1 $node"
}

# shellcheck shell=bash
# Runs a user's own sbatch script as its child, and records the job's state as a managed job does.
#
# Arguments: the submission's tag, and `INDEX:MEMBER.ATTEMPT` for each element of the array. Its stdout and
# stderr are the script's, so it writes nothing there. It needs `write_script`, `set_variables`, `interpreter` and `arguments`.

run_plain() {
  local serial=0 again=0 errors=0 slots=0 started=0 restarts=${SLURM_RESTART_COUNT:-0} state_file='' avoided='' failed_rank='' slurm_log stderr
  local tag=$1 word member attempt own job shard states=$launch/states child keeper sampler news status cause name is_told=''
  for word in "${@:2}"; do [[ ${word%:*} != "${SLURM_ARRAY_TASK_ID:-0}" ]] || break; done
  word=${word#*:} && member=${word%.*} attempt=${word#*.} && own=$member.0.$attempt shard=$((member / shard_size))
  ((shard == 0)) || states+=/more/$shard
  job=$launch/$((first + member))/task-0/jobs/$((attempt + 1))
  [[ ! -e $launch/retries/$member.0.$((attempt + 1)) ]] || { echo 'tow: another computer has retried this job' >&2 && exit 1; }
  watch_own_log
  exec {stderr}>&2 2>/dev/null
  own_log=/proc/$$/fd/$stderr
  rm -f "$submitted_from/.$tag"
  exec {slurm_log}>>"$launch/slurm/$tag${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}.log" || exec {slurm_log}>/dev/null
  await_states
  # Slurm runs a requeued script again, however it had ended.
  state_of "$member.0"
  if [[ ${found##*/} == "$own".* ]]; then
    state_file=$found
    IFS=. read -r _ _ _ serial _ _ _ _ _ started _ <<<"${found##*/}"
  fi
  (umask 077 && mkdir -p "$job" && write_script "$job/script") || finish FAILED_PRECHECKS - no_files
  link_output
  record_state RUNNING
  claim_submission "$tag"
  notify_of_start "$launch"
  exec {news}<> <(:)
  keep_script <&0 &
  keeper=$!
  for name in $TOW_SIGNALS TERM; do
    # shellcheck disable=SC2064
    trap "woken=1; tell_script $name" "$name"
  done
  read -r -u "$news" child
  sample_first_node </dev/null &>/dev/null &
  sampler=$!
  flush_output >/dev/null &
  await_child "$keeper"
  # This line comes first only if the keeper was killed before it could write the status.
  echo 137 >&"$news"
  until read -r -u "$news" status; do :; done
  kill $!
  kill -KILL "$sampler"
  # One that Slurm is ending or requeueing has no end of its own, however it exits.
  if [[ -n $is_told ]] || find_cause; then
    [[ -n $is_told && $is_told != unknown ]] || record_state INTERRUPTED - "${cause:-unknown}"
    notify_of_end "$launch" list_states
    exit "$status"
  fi
  # Slurm fails a job for that too, whatever its status, and then starts none that depend on it.
  ! has_memory_kill || finish FAILED "$status" out_of_memory
  ((status)) || finish SUCCEEDED 0 exit
  ! tells_of_memory_kill "$own_log" || finish FAILED "$status" out_of_memory
  finish FAILED "$status" exit
}

# The other nodes would each need a step, which could hold up the script's own.
sample_first_node() {
  local node=0 TOW_HOLD=${job%/jobs/*} TOW_ATTEMPT=$attempt TOW_NODE_GPUS=${SLURM_GPUS_ON_NODE:-0} SLURM_STEP_GPUS=${SLURM_JOB_GPUS:-}
  exec 3>/dev/null {stderr}>&- {slurm_log}>&- {news}>&-
  sample_node
}

# await_child PID: outlasts the traps that set `woken`. bash can lose the end of a child that comes with a signal, and
# would then wait for it until every other child has ended.
await_child() {
  local woken
  while woken=; wait "$1"; [[ -n $woken ]] && kill -0 "$1"; do :; done
}

# Writes the script's pid to `news`, and then its status, which `wait` may lose.
keep_script() {
  # shellcheck disable=SC2086
  trap : $TOW_SIGNALS TERM
  (
    echo "$BASHPID" >&"$news"
    exec 2>&"$stderr" {stderr}>&- {slurm_log}>&- {news}>&-
    start_script "${interpreter[@]}" "$job/script" "${arguments[@]}"
  )
  echo $? >&"$news"
}

# By the count of this step's cgroup.
has_memory_kill() {
  local events
  while IFS=: read -r _ name word; do
    [[ $word == */step_* ]] || continue
    case $name in
      memory) events=/sys/fs/cgroup/memory$word/memory.oom_control ;;
      '') events=/sys/fs/cgroup$word/memory.events ;;
    esac
  done </proc/self/cgroup
  grep -qs '^oom_kill [1-9]' "${events:-/dev/null}"
}

# `jobs logs` reads the files that Slurm has opened, under the names of two ranks' logs.
link_output() {
  local rank=0 descriptor path
  for descriptor in 1 "$stderr"; do
    path=$(readlink "/proc/$$/fd/$descriptor")
    [[ -f /proc/$$/fd/$descriptor && ($descriptor == 1 || ! /proc/$$/fd/1 -ef $own_log) ]] || continue
    [[ $path -ef $job/run-$rank.log ]] || ln -f "$path" "$job/run-$rank.log" || ln -sf "$path" "$job/run-$rank.log"
    rank=1
  done
  printf 'run-%s 0 -\n' 0 1 >"$job/ranks"
}

# NFS keeps what was written on this host for half a minute, unless someone here asks for the file's time.
flush_output() {
  exec 4<> <(:)
  while read -r -t 1 -u 4 _ || kill -0 $$; do for name in /proc/$$/fd/1 "$own_log"; do [[ -s $name ]]; done; done
}

# start_script COMMAND...: with the variables that Slurm gave this script, and then the launch's.
start_script() {
  local tow_entry tow_others=()
  # shellcheck disable=SC2034 # The launch's files of variables go by these.
  TOW_LAUNCH=$launch TOW_MEMBER=$member
  # shellcheck disable=SC2046,SC2163
  export -n $(compgen -e)
  while IFS= read -r -d '' tow_entry; do
    case ${tow_entry%%=*} in
      *[!A-Za-z0-9_]* | [0-9]* | SHELLOPTS | BASHOPTS | UID | EUID | PPID) tow_others+=("$tow_entry") ;;
      *) unset -v "${tow_entry%%=*}" && export "${tow_entry?}" ;;
    esac 2>/dev/null
  done </proc/$$/environ
  set_variables
  exec /usr/bin/env "${tow_others[@]}" "$@"
}

# Slurm's last TERM reaches the script by itself, unless cgroups track the job. Any other signal comes only here.
tell_script() {
  if [[ $1 == TERM ]] && is_ending; then
    [[ $(</proc/self/cgroup) != */step_* ]] || kill -TERM "$child"
    logged_cause
    is_told=$cause
    record_state INTERRUPTED - "$cause"
  else
    kill -"$1" "$child"
  fi
}

# finish STATE CODE REASON: the daemon removes the secrets after a failure, for which a site may requeue the job.
finish() {
  local secrets=("$launch"/jobs/0/secrets-*)
  record_state "$@"
  notify_of_end "$launch" list_states
  if [[ $1 == SUCCEEDED && -e ${secrets[-1]} ]] && is_last; then rm -f "${secrets[@]}"; fi
  exit "${2/-/1}"
}

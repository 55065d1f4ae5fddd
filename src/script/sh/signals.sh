# shellcheck shell=bash
# Slurm sends a signal to all of a job's steps, or to its batch script, or to both. TERM may mean
# that the job is ending, or be a warning like any other. Only the task's programs must see those.
# The numbers are USR1, USR2, ALRM, URG, XCPU, VTALRM, PROF, IO, PWR and the real-time signals.
printf -v TOW_WARNINGS '%s ' 10 12 14 23 24 26 27 29 30 {34..64}
export TOW_WARNINGS TOW_SIGNALS="HUP INT QUIT ABRT $TOW_WARNINGS"

# Runs `drive` in a process group of its own, out of reach of the batch script's
# signals, and passes those on to the steps.
supervise() {
  local driver name status woken
  watch_own_log
  set -m
  { set +m; begin; drive; } &
  driver=$!
  set +m
  for name in $TOW_SIGNALS TERM; do
    # shellcheck disable=SC2064
    trap "woken=1; pass_on $name" "$name"
  done
  while woken=; wait "$driver"; status=$?; [[ -n $woken ]]; do :; done
  exit "$status"
}

# at_exit FUNCTION: runs it once as this shell ends, undisturbed by TERM.
at_exit() {
  last_act=$1
  trap wrap_up EXIT
  trap terminate TERM
}

wrap_up() {
  trap '' TERM
  trap - EXIT
  "$last_act"
}

# How a trap on TERM ends the shell. A bare `exit` would cut short a trap on EXIT that has just begun.
terminate() {
  wrap_up
  exit 143
}

# Sets `self`, this job's id, and where its log begins.
watch_own_log() {
  # The last member of an array has the array's own id.
  self=$SLURM_JOB_ID
  [[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || self=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  # Inside a job, Slurm's commands need no help to find the cluster.
  unset SLURM_CLUSTERS
  # Slurm says there why it ends the job. What comes before is from earlier runs.
  own_log=/proc/$$/fd/2
  log_start=0
  [[ ! -s $own_log ]] || log_start=$(stat -L -c %s "$own_log" 2>/dev/null)
}

pass_on() {
  local steps
  # A managed job has asked for USR2 itself, ahead of its time limit.
  if [[ $1 == 12 && ${max_slots:-0} != 0 ]] || { [[ $1 == TERM ]] && is_ending; }; then
    kill -"$1" "$driver"
  else
    # A signal to the whole job would end its `extern` step, and with that a private /tmp.
    mapfile -t steps < <(squeue --noheader --steps --jobs="$self" --format=%i | grep '\.[0-9]*$')
    ((${#steps[@]} == 0)) || scancel --quiet --signal="$1" "${steps[@]}"
  fi
}

# A controller that does not answer counts as yes, since KILL may be on its way.
is_ending() {
  [[ $(timeout 2 squeue --noheader --states=all --jobs="$self" --format=%T 2>/dev/null) != RUNNING ]]
}

# read_request NAME...: for a step that must look up every second. Sets nothing if no line has come, and fails at the end of stdin.
# A timeout can strike in the middle of a line and tear it. So each request begins with a space, and only that is read with one.
read_request() {
  read -r -t 1 -N 1 _ || read -r -t 0 _ || return 0
  read -r "$@"
}

# With cgroups, Slurm signals only a step's own tasks, and with proctrack/pgid only their process groups.
# The workers then pass signals on.
choose_who_signals() {
  export TOW_PASS_SIGNALS=
  if [[ -n $TOW_CGROUP ]] || grep -qsi '^ *ProctrackType *= *proctrack/pgid' "${SLURM_CONF:-/etc/slurm/slurm.conf}"; then
    TOW_PASS_SIGNALS=1
  fi
}

# Sets `patience` to the seconds for which things can be put off after the last TERM, until just
# before Slurm's KILL.
find_patience() {
  read -r _ _ patience _ < <(timeout 2 scontrol show config | grep '^KillWait')
  patience=$((${patience:-30} > 6 ? ${patience:-30} - 3 : patience / 2))
}

# Sets `cause` to how Slurm is ending this job: preempted, timeout, node_failure, cancelled or
# unknown. Fails if it is not. A warning that comes with the time limit near counts as that limit.
find_cause() {
  local state preempted ends reason now
  cause=
  IFS='|' read -r state preempted ends reason < <(SLURM_TIME_FORMAT=%s timeout 10 squeue --noheader --states=all \
    --jobs="$self" --Format='State:0|,PreemptTime:0|,EndTime:0|,Reason:0' 2>/dev/null)
  printf -v now '%(%s)T' -1
  if [[ $preempted == [0-9]* ]]; then
    cause=preempted
  elif [[ ${state:-RUNNING} == RUNNING ]]; then
    [[ -z ${signalled:-} || $ends != [0-9]* ]] || ((ends - now > ${warned_at:-0})) || cause=timeout
    [[ -n $state || ${signalled:-} != *TERM* ]] || cause=unknown
  elif [[ $state != SUSPENDED ]]; then
    logged_cause
    [[ $reason != TimeLimit ]] || cause=timeout
  fi
  [[ -n $cause ]]
}

# The same by Slurm's notice in the log, for a job that is known to be ending.
logged_cause() {
  case $(tail -c +$((log_start + 1)) "$own_log" 2>/dev/null | grep -F '*** JOB ') in
    *'TIME LIMIT'*) cause=timeout ;;
    *PREEMPTION*) cause=preempted ;;
    *'NODE FAILURE'*) cause=node_failure ;;
    '' | *REQUEUE*) cause=unknown ;;
    *) cause=cancelled ;;
  esac
}

# tells_of_memory_kill LOG...: whether one ends with Slurm's remark on a step that ran out.
tells_of_memory_kill() {
  tail -qn 5 "$@" 2>/dev/null | grep -qE '^(srun|slurmstepd|\[[-0-9T:.]*\] error).*(oom.kill|Out Of Memory)'
}

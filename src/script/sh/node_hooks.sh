# shellcheck shell=bash
# A part of worker.sh: runs the hooks of an event as it would a job's script, one after the other.

due_event='' due_by='' has_had_term=''

# start_hooks EVENT NODES [after-term]: once, on the first so many nodes. Slurm's TERM reaches the nodes one by one, and would
# end a hook that had begun before it. So they wait for this node's, though not for long.
start_hooks() {
  [[ -z $due_by && $node -lt $2 ]] || return 0
  due_event=$1 due_by=0
  [[ -z ${3:-} ]] || due_by=$((SECONDS + 3))
  start_due_hooks
}

start_due_hooks() {
  [[ -n $due_event && (-n $has_had_term || $SECONDS -ge $due_by) ]] || return 0
  # A container that has lost its files has no /dev/null, and the head must not wait for that.
  { run_hooks "$due_event" </dev/null || echo 'hooked failed'; } &
  due_event=
}

run_hooks() {
  local number seconds events failed='' id=0 phase=run places=("${!nodes[@]}") log=$TOW_HOLD/jobs/0/$1-$node.log
  outlast_signals
  places=("${places[@]/%/:}")
  describe_job 0 0 -
  # A managed job has one log for everything.
  if [[ -n ${TOW_LAUNCH:-} ]]; then exec 2>>"$TOW_HOLD/jobs/1/run-$node.log"; elif [[ -n $TOW_LOG_FILES ]]; then exec 2>"$log"; fi
  while read -r -u 5 number seconds events; do
    [[ " $events " != *" $1 "* ]] || SKYPILOT_HOOK_EVENT=$1 run_hook "$number" "$seconds" || failed=failed
  done 5<"$TOW_JOB/hooks"
  echo "hooked $failed"
}

# run_hook NUMBER SECONDS
run_hook() {
  local pid code until=$((SECONDS + $2))
  set -m
  TOW_RANK=$node enter_script "$TOW_JOB/hook-$1.sh" >/dev/null 3>&- 5<&- &
  pid=$!
  set +m
  {
    while kill -0 "$pid" && ((SECONDS <= until)); do read -r -t 0.05 _ <> <(:); done
    kill -0 "$pid" && kill -KILL -- "-$pid" && code="passed its timeout of $2 s"
    wait "$pid" || code=${code:-"failed with exit code $?"}
  } 2>/dev/null
  [[ -z $code ]] || { echo "tow: hook $1 $code" >&2 && false; }
}

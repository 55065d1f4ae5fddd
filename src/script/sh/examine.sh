# shellcheck shell=bash
# A part of worker.sh: looks into a job that has hung or failed.

# examine ID [gpus]: writes what the job's processes are doing to its log, unless only the GPUs are asked about. It reports
# `faulty` for a broken GPU, `stuck` for a process that is stopped or held in the kernel, `idle` or `busy` for the GPUs, or `-`.
examine() {
  local readings reading verdict=- log=${logs[$1]# }
  outlast_signals
  read_gpus
  for reading in "${readings[@]}"; do
    [[ $reading != -* && $verdict != busy ]] || continue
    if ((${reading%% *} < IDLE_BELOW)); then verdict=idle; else verdict=busy; fi
  done
  [[ -n ${2:-} || -z ${first_pid[$1]} ]] || describe_job_processes "$1" >>"$TOW_HOLD/jobs/$1/${log%% *}"
  [[ -z $gpu_fault ]] || verdict=faulty
  echo "examined $node $verdict"
} 2>/dev/null

describe_job_processes() {
  local task_processes position
  find_task_processes "$1"
  describe_processes "$SLURMD_NODENAME"
  for position in "${!readings[@]}"; do
    # shellcheck disable=SC2086
    set -- ${readings[position]}
    if [[ $1 == - ]]; then echo "  GPU $position: could not be read"; else echo "  GPU $position: $1% busy, $2 of $3 MiB"; fi
  done
  [[ -z $gpu_fault ]] || { answer=${answer%%$'\n'*} && echo "  the driver has a fault: ${answer:-it does not answer}"; }
}

# find_task_processes ID: sets `task_processes` to the job's own, and those of the steps that it has started.
find_task_processes() {
  local marked own_processes pid
  local -A sightings=()
  find_marked "$1"
  find_own_processes
  task_processes=()
  for pid in "${marked[@]}"; do task_processes[pid]=$pid; done
  for pid in "${own_processes[@]}"; do ! has_variables "$pid" 'SKYPILOT_INTERNAL_JOB_ID=*' || task_processes[pid]=$pid; done
  task_processes=("${task_processes[@]}")
}

dump_stacks() {
  local task_processes
  outlast_signals
  find_task_processes "$1"
  abort_pythons
  echo "examined $node -"
} 2>/dev/null

# shellcheck shell=bash
# A part of worker.sh: looks into a job that has hung or failed.

MOST_DESCRIBED=200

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
  local task_processes pid stat words word waits position
  find_task_processes "$1"
  printf '\ntow: what was running on %s:\n' "$SLURMD_NODENAME"
  for pid in "${task_processes[@]:0:MOST_DESCRIBED}"; do
    read_stat "$pid" || continue
    [[ ${stat[0]} != [DTt] ]] || verdict=stuck
    words='' waits=''
    while IFS= read -r -d '' word; do words+=" $word"; done <"/proc/$pid/cmdline"
    # A rank's own shell has Towline's text there.
    [[ $words != *"\$TOW_HOLD/enter.sh"* ]] || words=" ${words##*/}"
    read -r waits <"/proc/$pid/wchan"
    words=${words//[[:cntrl:]]/ } waits=${waits#0}
    echo "  pid $pid, child of ${stat[1]}, state ${stat[0]}${waits:+ in $waits}, $(((stat[11] + stat[12]) / 100)) s of CPU:${words:0:200}"
  done
  for position in "${!readings[@]}"; do
    # shellcheck disable=SC2086
    set -- ${readings[position]}
    if [[ $1 == - ]]; then echo "  GPU $position: could not be read"; else echo "  GPU $position: $1% busy, $2 of $3 MiB"; fi
  done
  [[ -z $gpu_fault ]] || echo "  the driver reports a fault: ${answer:0:200}"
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

is_python() { [[ $(readlink "/proc/$1/exe") == */python*([^/]) ]]; }

# dump_stacks ID: at ABRT, Python's fault handler prints the stack of each thread, even one that waits in a library, and ends.
# One at a time, since the stacks share a log.
dump_stacks() {
  local task_processes pid tries at
  outlast_signals
  find_task_processes "$1"
  # Children first, since a launcher that ends takes them along.
  for ((at = ${#task_processes[@]} - 1; at >= 0; at--)); do
    pid=${task_processes[at]}
    { is_python "$pid" && handles "$pid" 6; } || continue
    # Where core files are on, this keeps its memory out of one.
    echo 0 >"/proc/$pid/coredump_filter"
    kill -ABRT "$pid" && kill -CONT "$pid"
    for ((tries = 0; tries < 5; tries++)); do read_stat "$pid" && [[ ${stat[0]} != Z ]] && sleep 0.02; done
  done
  echo "examined $node -"
} 2>/dev/null

# shellcheck shell=bash
# A part of worker.sh and of dispatcher.sh: what the processes in `task_processes` are doing.

MOST_DESCRIBED=200

# describe_processes NODE: sets `verdict` to `stuck` if one is stopped or held in the kernel.
describe_processes() {
  local pid stat words waits
  printf '\ntow: what was running on %s:\n' "$1"
  for pid in "${task_processes[@]:0:MOST_DESCRIBED}"; do
    read_stat "$pid" || continue
    [[ ${stat[0]} != [DTt] ]] || verdict=stuck
    name_process "$pid"
    waits=
    read -r waits <"/proc/$pid/wchan"
    waits=${waits#0}
    echo "  pid $pid, child of ${stat[1]}, state ${stat[0]}${waits:+ in $waits}, $(((stat[11] + stat[12]) / 100)) s of CPU:${words:0:200}"
  done
}

# name_process PID: sets `words` to its program and script. Options and URLs are left out, since they may hold secrets.
name_process() {
  local word count=0
  words=
  while ((count < 2)) && IFS= read -r -d '' word; do
    [[ $word != -[mu] ]] || continue
    [[ $word != -* && $word != *[=:]* ]] || ((count == 0)) || break
    words+=" ${word//[[:cntrl:]]/ }" count=$((count + 1))
  done <"/proc/$1/cmdline"
}

is_python() { [[ $(readlink "/proc/$1/exe") == */python*([^/]) ]]; }

# At ABRT, Python's fault handler prints the stack of each thread, even one that waits in a library, and ends.
# One at a time, since the stacks share a log.
abort_pythons() {
  local pid tries at stat
  # Children first, since a launcher that ends takes them along.
  for ((at = ${#task_processes[@]} - 1; at >= 0; at--)); do
    pid=${task_processes[at]}
    { is_python "$pid" && handles "$pid" 6; } || continue
    # Where core files are on, this keeps its memory out of one.
    echo 0 >"/proc/$pid/coredump_filter"
    kill -ABRT "$pid" && kill -CONT "$pid"
    for ((tries = 0; tries < 5; tries++)); do read_stat "$pid" && [[ ${stat[0]} != Z ]] && sleep 0.02; done
  done
}

#!/bin/bash
# The first part of worker.sh: finding a job's processes, and what the kernel has done to them.
#
# A process carries its job's mark as its limit on file locks, which Linux does not enforce. Unlike a
# variable, that survives `env -i` and a change of title, and does not pass to a job from sbatch. The
# mark is the worker's pid, three digits for a pool's lane, and the job's number in seven. Sessions have the number 0.
marker=$$ part='???'

# By job, the process groups of its ranks and of their children. They find a process that has changed that limit, or
# could not be marked.
declare -A groups=()
memory_events=/proc/vmstat memory_kills=0 memory_kill_at=-1

set_mark() { ulimit -S -x $((marker * 10 ** 10 + $1)) 2>/dev/null; }

# read_whole FILE: sets `text`, and fails if that is empty. A process's files must be read to their end. If `read` stops
# sooner it seeks back, which fails once the process has gone, and bash then gives the rest to the next `read` of any file.
read_whole() {
  text=
  read -r -d '' text <"$1"
  [[ -n $text ]]
}

# find_marked ID [FIRST_PID]: sets `marked` to the processes of that job, or with no ID of any job.
find_marked() {
  local id=$1 any="Max file locks            $marker?????????? " own own_groups=${groups[*]} last='' since path text paths others=()
  own=$any
  [[ -z $1 ]] || { printf -v own 'Max file locks            %s%s%07d ' "$marker" "$part" "$1" && own_groups=${groups[$1]}; }
  [[ -z ${2:-} ]] || read -r _ _ _ _ last </proc/loadavg
  since=$((last >= ${2:-1} ? ${2:-0} : 0))
  if ((since && last - since < 50)); then eval "paths=(/proc/{$2..$last})"; else paths=(/proc/[0-9]*); fi
  marked=()
  # shellcheck disable=SC2053,SC2086
  for path in "${paths[@]}"; do
    ((${path#/proc/} >= since)) || continue
    read_whole "$path/limits" || continue
    if [[ $text != *$own* ]]; then
      { [[ $text != *$any* && -O $path ]] && read_whole "$path/stat"; } || continue
      # Only its start, since bash takes the square of the length to cut a text at its last bracket.
      text=${text:0:128}
      # After the program's name come its state, its parent and its group.
      set -- ${text##*) }
      [[ "$own_groups " == *" $3 "* ]] || { others+=("${path#/proc/} $2 $3") && continue; }
    fi
    marked+=("${path#/proc/}")
  done 2>/dev/null
  while adopt_children; do :; done
}

# Moves those of `others` whose parent is in `marked` there too, and fails if there are none. Each is `PID PARENT GROUP`.
adopt_children() {
  local index parents=" ${marked[*]} " count=${#marked[@]}
  for index in "${!others[@]}"; do
    # shellcheck disable=SC2086
    set -- ${others[index]}
    [[ $parents == *" $2 "* ]] || continue
    marked+=("$1")
    unset 'others[index]'
    # Its parent may end before it does.
    [[ -z $id ]] || groups[$id]+=" $3"
  done
  ((${#marked[@]} > count))
}

# kill_marked ID [FIRST_PID]: looks again until nothing is new, since a process may just be forking.
kill_marked() {
  local marked killed='' pid text clients
  while find_marked "$@"; [[ ${#marked[@]} != 0 && ${marked[*]} != "$killed" ]]; do
    clients=()
    for pid in "${marked[@]}"; do
      if read_whole "/proc/$pid/comm" && [[ ${text%$'\n'} =~ ^(srun|salloc)$ ]]; then clients+=("$pid"); else kill -KILL "$pid"; fi
    done
    ((${#clients[@]} == 0)) || end_clients "${clients[@]}"
    killed=${marked[*]}
  done 2>/dev/null
}

# end_clients PID...: at TERM, srun and salloc end what they have in Slurm. KILL alone would leave that running.
end_clients() {
  local tries=40
  kill -TERM "$@"
  while ((tries--)) && kill -0 "$@"; do read -r -t 0.05 _ <> <(:); done
  kill -KILL "$@"
}

# read_stat PID: sets `stat` to the fields after the program's name: its state, its parent, and so on.
read_stat() {
  local text
  read_whole "/proc/$1/stat" || return
  # A name has at most 64 characters, and bash takes the square of the length to cut a text at its last bracket.
  REPLY=${text:0:80}
  # shellcheck disable=SC2206
  stat=(${REPLY##*) }${text:80})
}

# handles PID NUMBER: by its mask of signal handlers.
handles() {
  local text pattern=$'\nSigCgt:\t([0-9a-f]+)'
  read_whole "/proc/$1/status" && [[ $text =~ $pattern ]] && ((0x${BASH_REMATCH[1]} >> ($2 - 1) & 1))
}

# Reads a process's cgroups, and sets `memory_events` to the file that counts its kills for lack of memory.
# A container may hide that, or call its cgroup `/` beside the host's files. The whole node's count must then do.
find_memory_events() {
  local controllers path file
  while IFS=: read -r _ controllers path; do
    case $controllers in
      memory) file=/sys/fs/cgroup/memory$path/memory.oom_control ;;
      '') file=/sys/fs/cgroup$path/memory.events ;;
      *) continue ;;
    esac
    [[ -z $TOW_CGROUP || $path == / || ! -r $file ]] || memory_events=$file
  done
}

# In one read, since the kernel makes such a file anew for each.
note_memory_kills() {
  local text pattern='oom_kill ([0-9]+)'
  read_whole "$memory_events" 2>/dev/null
  [[ ! $text =~ $pattern || ${BASH_REMATCH[1]} == "$memory_kills" ]] || memory_kills=${BASH_REMATCH[1]} memory_kill_at=$SECONDS
}

# lacked_memory BEGAN_AT CODE: whether such a kill is the likely cause of a rank's failure. The node's
# jobs share one count, so a kill that a rank has plainly died of is not held against another.
lacked_memory() {
  note_memory_kills
  ((memory_kill_at >= $1 && SECONDS - memory_kill_at < 60)) || return
  [[ $2 == 137 || $memory_events != /proc/vmstat ]] || return
  (($2 != 137)) || memory_kill_at=-1
}

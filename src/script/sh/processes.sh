#!/bin/bash
# The first part of worker.sh: finding a job's processes, and what the kernel has done to them.
#
# A process carries its job's mark as its limit on file locks, which Linux does not enforce. Unlike a
# variable, that survives `env -i` and a change of title, and does not pass to a job from sbatch. The
# mark is the worker's pid, followed by the job's number in ten digits. Sessions have the number 0.

# By job, its ranks' process groups. They find a process that has changed that limit, or could not be marked.
declare -A groups=()
memory_events=/proc/vmstat memory_kills=0 memory_kill_at=-1

set_mark() { ulimit -S -x $(($$ * 10 ** 10 + $1)) 2>/dev/null; }

# find_marked ID [FIRST_PID]: sets `marked` to the processes of that job, or with no ID of any job.
find_marked() {
  local any="Max file locks            $$?????????? " own own_groups=${groups[*]} last='' path text paths
  own=$any
  [[ -z $1 ]] || own="Max file locks            $(($$ * 10 ** 10 + $1)) " own_groups=${groups[$1]}
  [[ -z ${2:-} ]] || read -r _ _ _ _ last </proc/loadavg
  if ((last >= ${2:-1} && last - ${2:-0} < 500)); then eval "paths=(/proc/{$2..$last})"; else paths=(/proc/[0-9]*); fi
  marked=()
  # shellcheck disable=SC2053,SC2086
  for path in "${paths[@]}"; do
    text=
    read -r -d '' text <"$path/limits"
    if [[ $text != *$own* ]]; then
      [[ -n $text && $text != *$any* && -O $path ]] || continue
      # Only its start, since bash takes the square of the length to cut a text at its last bracket.
      read -r -n 128 text <"$path/stat" || continue
      # After the program's name, its group is the third field.
      set -- ${text##*) }
      [[ "$own_groups " == *" $3 "* ]] || continue
    fi
    marked+=("${path#/proc/}")
  done 2>/dev/null
}

# kill_marked ID [FIRST_PID]: looks again until nothing is new, since a process may just be forking.
kill_marked() {
  local marked killed=''
  while find_marked "$@"; [[ ${#marked[@]} != 0 && ${marked[*]} != "$killed" ]]; do
    kill -KILL -- "${marked[@]}" 2>/dev/null
    killed=${marked[*]}
  done
}

# handles PID NUMBER: by its mask of signal handlers.
handles() {
  local key mask
  while read -r key mask; do [[ $key != SigCgt: ]] || break; done <"/proc/$1/status" || return
  ((0x${mask:-0} >> ($2 - 1) & 1))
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
  read -r -d '' text 2>/dev/null <"$memory_events"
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

# shellcheck shell=bash
# A part of the sampler: the memory that this Slurm job needs on this node. Cached files make way when memory is short,
# and so do not count.

# Reads this process's cgroups, and sets `memory_cgroup` to the job's, if it has one that can be seen.
find_memory_cgroup() {
  local controllers path top file members
  memory_cgroup='' high_mark=0
  while IFS=: read -r _ controllers path; do
    case $controllers in
      memory) top=/sys/fs/cgroup/memory ;;
      '') top=/sys/fs/cgroup ;;
      *) continue ;;
    esac
    if [[ $path == */step_* ]]; then
      top+=${path%/step_*}
    else
      # enroot shows a container the cgroup above its own as the top, which may otherwise be the whole node's.
      members=$'\n'
      for file in "$top"/{,*/}cgroup.procs; do members+=$(<"$file")$'\n'; done
      [[ -n ${TOW_CGROUP:-} && $members == *$'\n'$$$'\n'* && ! -e $top/release_agent ]] || continue
    fi
    [[ ! -r $top/memory.current && ! -r $top/memory.usage_in_bytes ]] || memory_cgroup=$top
  done
}

# Sets `memory`, and raises `peak` by the kernel's own marks, which show what fell between two samples. Both are in KiB.
read_memory() { if [[ -n ${memory_cgroup:-} ]]; then read_cgroup_memory; else read_process_memory; fi; }

read_cgroup_memory() {
  local rows row private=0 shared=0 files=0 mark=0
  # At once, since the kernel makes the file anew for each `read`.
  mapfile -t rows <"$memory_cgroup/memory.stat"
  # Version 1 gives the sums over the steps last.
  for row in "${rows[@]}"; do
    case ${row% *} in
      anon | total_rss) private=${row#* } ;;
      shmem | total_shmem) shared=${row#* } ;;
      file | total_cache) files=${row#* } ;;
    esac
  done
  memory=$(((private + shared) / 1024))
  read -r mark <"$memory_cgroup/memory.peak" || read -r mark <"$memory_cgroup/memory.max_usage_in_bytes"
  ((mark > high_mark)) || return 0
  high_mark=$mark mark=$(((mark - files + shared) / 1024))
  peak=$((mark > peak ? mark : peak))
}

# A page that forked processes share counts for each.
read_process_memory() {
  local pid text files resident='VmHWM:[^0-9]*([0-9]+).*VmRSS:[^0-9]*([0-9]+)(.*RssFile:[^0-9]*([0-9]+))?'
  for pid in "${own_processes[@]}"; do
    { read_whole "/proc/$pid/status" && [[ $text =~ $resident ]]; } || continue
    files=${BASH_REMATCH[4]:-0}
    memory=$((memory + BASH_REMATCH[2] - files)) peak=$((BASH_REMATCH[1] - files > peak ? BASH_REMATCH[1] - files : peak))
  done
}

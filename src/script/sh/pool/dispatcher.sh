# shellcheck shell=bash
# The last part of dispatcher.sh, which runs a pool's members on one worker, inside its container if it has one.
#
# It takes the queue's entries in order, and starts *lanes* for each while there is room. A lane has its share of the
# GPUs, CPUs and memory, and runs one member after another until the entry has none left.
#
# Arguments: the worker's job directory, the members' shell, and this one's program. stdin has the members' variables. Descriptor 3 is
# the inbox, with `tick`, `listen LANE MAX_SILENCE`, `runs LANE PID INDEX JOB` and `ended LANE STATUS`. Lanes get CONT when they are to make way.
# It exits with 0 when it has nothing more to do, and otherwise with one of the codes in the file `worker`.

# By lane: its entry, its `CPUS MEMORY THOUSANDTHS POSITION...`, its member's `PID INDEX JOB`, that as it was a
# second ago, and the pid that was last told to end. By card: the thousandths that are free.
lane_entries=() lane_shares=() lane_members=() seen_members=() cancelled_members=() free_gpus=()
declare -A lanes_on=() exhausted=()

dispatch() {
  local ticks=0 idle_since=$SECONDS verdict=0 stopping='' index
  job=$1 member_shell=$2 own_bash=$3 is_allowed=1 is_kept='' idle_seconds=0 siblings=0
  # shellcheck source=/dev/null
  . "$job/worker" || exit
  printf -v starter '. %q' "${0%/*}/starter.sh"
  IFS= read -rd '' inherited
  exec </dev/null 3<> <(:)
  free_cpus=$cpus free_memory=$memory writer=$me
  for ((index = 0; index < gpus; index++)); do free_gpus[index]=1000; done
  marker=$(($(ulimit -S -x) / 10 ** 10))
  ((marker)) || marker=$$
  find_memory_events </proc/self/cgroup
  rm -f "$job"/{failures,hung}-*
  survey_code
  make_template || exit "$NO_FILES"
  trap 'stopping=1' TERM HUP QUIT ABRT
  # shellcheck disable=SC2086
  trap : INT $warnings
  tick &
  ticker=$!
  trap 'kill -KILL "$ticker" && wait "$ticker" 2>/dev/null' EXIT
  read_size
  while :; do
    [[ -z $is_allowed || -n $stopping || $verdict != 0 ]] || fill_lanes
    if ((${#lane_entries[@]})); then
      idle_since=$SECONDS
    elif [[ -n $stopping ]]; then
      exit 143
    elif [[ $verdict != 0 || -z $is_allowed ]] || { [[ -z $is_kept ]] && ((SECONDS - idle_since >= idle_seconds)); }; then
      exit "$verdict"
    fi
    await_change
  done
}

# Returns when it is time to look at the queue, which a busy worker does once a second.
await_change() {
  local kind lane rest
  while read -r -u 3 kind lane rest; do
    case $kind in
      runs)
        lane_members[lane]=$rest
        # It was not there to be told.
        [[ -z $stopping ]] || kill -TERM "${rest%% *}" 2>/dev/null
        ;;
      listen) lane_silences[lane]=$rest ;;
      ended) release_lane "$lane" "$rest" && return ;;
      tick)
        ((++ticks % 4 == 0)) && break
        ((${#lane_entries[@]})) || return
        ;;
    esac
  done
  read_size
  [[ -n $is_allowed && $verdict$stopping == 0 ]] || kill -CONT 0
  for lane in "${!lane_members[@]}"; do
    [[ ${lane_members[lane]} != "${seen_members[lane]}" ]] || tend_member
    seen_members[lane]=${lane_members[lane]}
  done
}

# For the lane's member, once it has run for a second.
tend_member() {
  local pid index id skipped
  # shellcheck disable=SC2086
  set -- ${lane_members[lane]}
  pid=$1 index=$2 id=$3
  read_entry "${lane_entries[lane]}"
  # NFS keeps what was written on this host for half a minute, unless someone here asks for the file's time.
  [[ -s $launch/$id/run-0.log ]]
  [[ -z ${lane_silences[lane]} || ${cancelled_members[lane]} == "$pid" || -n $stopping ]] || listen_to_member
  [[ ${cancelled_members[lane]} != "$pid" ]] && read_cancelled 2>/dev/null && [[ $skipped == *" k$index "* ]] || return 0
  cancelled_members[lane]=$pid
  end_member &
  disown
}

# While the member's first process lives, its lane starts no other, so all that has the lane's mark is its own.
end_member() {
  local marked left=40
  printf -v part %03d "$lane"
  groups[1]=" $pid"
  find_marked 1
  kill -0 "$pid" && kill -TERM "${marked[@]}"
  while ((left--)); do sleep 0.25 && kill -0 "$pid" || return; done
  kill -KILL "$pid"
} 2>/dev/null

tick() {
  # shellcheck disable=SC2086
  trap '' TERM HUP INT QUIT ABRT $warnings
  exec 4<> <(:)
  while read -r -t 0.25 -u 4 _ || kill -0 $$; do echo tick >&3; done
} &>/dev/null

fill_lanes() {
  local entry lane queued share
  list_queue || return 0
  for entry in "${queued[@]}"; do
    [[ -z ${exhausted[$entry]} ]] || continue
    read_entry "$entry"
    while ((${lanes_on[$entry]:-0} < count)); do
      # No later entry passes one that waits, and a member that was interrupted does not wait for a whole batch.
      take_share || { ((turn == 0)) || kill -CONT 0; return; }
      for ((lane = 1; ; lane++)); do [[ -n ${lane_entries[lane]} ]] || break; done
      lane_entries[lane]=$entry lane_shares[lane]=$share lanes_on[$entry]=$((${lanes_on[$entry]:-0} + 1))
      {
        # shellcheck disable=SC2086
        trap : TERM HUP INT QUIT ABRT $warnings
        # shellcheck disable=SC2086
        (run_lane $share)
        echo "ended $lane $?" >&3
      } &
      disown
    done
  done
}

# Sets `share` to what one of the entry's members needs, and takes that from what is free. Fails if it is not free.
take_share() {
  local need_cpus=$wants_cpus need_memory=$((memory ? wants_memory : 0)) each=1000 cards=$((wants_gpus / 1000)) card best positions=()
  ((${#lane_entries[@]} < 999)) || return
  ((wants_gpus == 0 || cards)) || each=$wants_gpus cards=1
  # One that states nothing, or more than there is, takes the whole worker. So does one whose GPUs cannot be told apart.
  if ((cards + need_cpus + need_memory == 0 || cards > gpus || need_cpus > cpus || need_memory > memory)) ||
    [[ $cards != 0 && $gpus != 1 && -z $names_gpus ]]; then
    need_cpus=$cpus need_memory=$memory each=1000 cards=$gpus
  fi
  ((need_cpus <= free_cpus && need_memory <= free_memory && (free_cpus || ${#lane_entries[@]} == 0 || cards))) || return
  # The fullest card that has room, so that whole ones stay free.
  while ((${#positions[@]} < cards)); do
    best=
    for card in "${!free_gpus[@]}"; do
      [[ -z ${positions[card]} && ${free_gpus[card]} -ge $each ]] || continue
      [[ -n $best ]] && ((free_gpus[best] <= free_gpus[card])) || best=$card
    done
    [[ -n $best ]] || return
    positions[best]=$best
  done
  for card in "${positions[@]}"; do ((free_gpus[card] -= each)); done
  ((free_cpus -= need_cpus, free_memory -= need_memory))
  share="$need_cpus $need_memory $each ${positions[*]}"
}

# release_lane LANE STATUS
release_lane() {
  local entry=${lane_entries[$1]} held=${lane_shares[$1]} card
  case $2 in
    0) exhausted[$entry]=1 ;;
    "$MADE_WAY") ;;
    "$NO_FILES" | "$BAD_NODE") verdict=$2 ;;
    # The signal may be on its way here.
    "$STOPPED") [[ -n $stopping ]] || { sleep 1 && [[ -n $stopping ]]; } || exit "$LANE_LOST" ;;
    # Only the end of all that runs here makes its member safe to run again.
    *) [[ -n $stopping ]] || exit "$LANE_LOST" ;;
  esac
  unset "lane_entries[$1]" "lane_shares[$1]" "lane_members[$1]"
  lanes_on[$entry]=$((${lanes_on[$entry]} - 1))
  # shellcheck disable=SC2086
  set -- $held
  ((free_cpus += $1, free_memory += $2))
  for card in "${@:4}"; do ((free_gpus[card] += $3)); done
  return 0
}

dispatch "$@"

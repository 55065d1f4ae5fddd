# shellcheck shell=bash
# A part of dispatcher.sh: a member's `max_silence`. The dispatcher ends a member that has hung, and leaves the file
# `hung-PID` for the lane, which then counts that as a failure.

# By lane: its members' limit in seconds; its member's `PID LOG_SIZE` as last seen, and for how many looks that has stood.
lane_silences=() last_heard=() silent_looks=()

# For the lane's member, once a second. Counting looks leaves out the time of a suspension.
listen_to_member() {
  local log=$launch/$id/run-0.log heard
  { ((++silent_looks[lane] % 5 == 0)) && kill -0 "$pid"; } || return 0
  heard="$pid $(stat -c %s "$log")"
  [[ $heard == "${last_heard[lane]}" ]] || { last_heard[lane]=$heard silent_looks[lane]=0 && return; }
  ((silent_looks[lane] >= lane_silences[lane])) || return 0
  silent_looks[lane]=0
  { printf '\ntow: it has printed nothing for %s s, so it counts as hung\n' "${lane_silences[lane]}" >>"$log" && true >"$job/hung-$pid"; } || return 0
  cancelled_members[lane]=$pid
  end_hung_member >>"$log" &
  disown
} 2>/dev/null

end_hung_member() {
  local marked task_processes
  printf -v part %03d "$lane"
  groups[1]=" $pid"
  find_marked 1
  task_processes=("${marked[@]}")
  describe_processes "${me#*.*.*.*.}"
  abort_pythons
  end_member
}

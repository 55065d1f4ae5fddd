# shellcheck shell=bash
# A part of dispatcher.sh: a lane claims the members of its entry, one at a time, and runs each to its end.
#
# A claim is a file that only one can create, and has its worker's name. The order of claim, journal, list of cancelled
# members and start is what lets the daemon cancel safely: it writes that list first, and reads the journals then.
# The functions that run for every member are short, since bash copies one at each call.

MADE_WAY=3 STOPPED=4

# run_lane CPUS MEMORY THOUSANDTHS POSITION...: exits with 0 if the entry has no member left.
run_lane() {
  local index=$first_index end=$((first_index + count)) makes_way='' streak=0 bad_streak=5 excused='' swept_at=$SECONDS noted_at=-1 claimed_at
  local is_claimed owner member attempt dir began code pid streak_file=$job/failures-${launch##*/}
  trap 'stopping=1' TERM HUP QUIT ABRT
  # shellcheck disable=SC2086
  trap : INT $warnings
  trap 'makes_way=1' CONT
  trap '[[ -z $unswept ]] || sweep' EXIT
  printf -v part %03d "$lane"
  # Its launch was cleaned, if the file system itself says so.
  [[ -d $batch || $(stat -- "$batch" 2>&1) != *'No such file or directory' ]] || drop_entry
  persist load_batch
  echo "listen $lane $max_silence" >&3
  open_starter "$@"
  persist note_lane
  while ((index < end)); do
    [[ -z $makes_way ]] || exit "$MADE_WAY"
    if [[ $skipped != *" $index "* ]]; then
      claimed_at=$SECONDS
      claim || persist claim
      [[ -n $is_claimed ]] || { pass_claimed && continue; }
      # The last one's claim takes the entry away, so that no worker waits for room for it.
      ((index + 1 < end)) || rm -f "$pool/queue/$entry"
      take_turn
      [[ -z $stopping ]] || exit "$STOPPED"
    fi
    index=$((index + 1))
  done
  drop_entry
}

drop_entry() {
  [[ ! -e $pool/queue/$entry ]] || rm -f "$pool/queue/$entry"
  exit 0
}

# persist COMMAND...: shared storage that fails for a minute stops this worker, and fails no member.
persist() {
  local since=$SECONDS
  until "$@"; do
    [[ -z $stopping ]] && ((SECONDS - since < minute)) || exit "$NO_FILES"
    nap 1
  done
}

nap() {
  local left=$1
  while ((left--)) && [[ -z $stopping ]]; do sleep 1; done
}

# shellcheck source=/dev/null
load_batch() {
  local files=("$launch"/jobs/0/secrets-*)
  secrets=
  . "$launch/batch-0.sh" && read_members && read_cancelled || return
  [[ ${files[0]} == *'*' ]] || IFS= read -rd '' secrets <"${files[-1]}" || [[ -n $secrets ]]
}

# By these lines, whoever outlives this worker knows where to look for its claims. The dot shows that one is whole.
note_lane() { echo "lane $lane $entry ." >>"$pool/lanes/$me"; }

# `skipped` has the index of each member that must not start, and also `kINDEX` if it must end, each between spaces.
read_cancelled() {
  REPLY=
  read -r <"$batch/cancelled"
  [[ -n $REPLY ]] && skipped=$REPLY
}

# Sets `is_claimed`. Fails if it is not known whether anybody has the claim.
claim() {
  is_claimed='' owner=''
  set -C
  { is_claimed=1 && echo "$me"; } 2>/dev/null >"$batch/$index.$turn"
  set +C
  [[ -n $is_claimed ]] || { [[ -e $batch/$index.$turn ]] || { true <"$batch/" && [[ -e $batch/$index.$turn ]]; }; return; }
  # NFS tells of a full disk only when the file is closed, and an empty claim counts as abandoned.
  read -r owner <"$batch/$index.$turn"
  [[ $owner == "$me" ]] || fill_claim "$batch/$index.$turn"
}

fill_claim() {
  until read -r owner <"$1" && [[ $owner == "$me" ]]; do
    ((SECONDS - claimed_at < minute / 3)) || exit "$NO_FILES"
    sleep 1
    echo "$me" >"$1"
  done
}

# Claims are made in order, so all before a claimed one are taken too. The steps double, since many lanes may be ahead.
pass_claimed() {
  local step=1
  while [[ -e $batch/$((index + step)).$turn ]] && ((index + step < end)); do index=$((index + step)) step=$((step * 2)); done
  index=$((index + 1))
}

# Runs the claimed member until it has ended, unless this worker is stopped first. Then its claim is handed back later.
take_turn() {
  local step=0 again=$again errors=$errors started=$started
  choose_member
  dir=$launch/$((first + member))
  # By now, another worker may have taken the claim for abandoned.
  ((SECONDS - claimed_at < minute / 2)) || { persist post_again && return; }
  ((started)) || printf -v started '%(%s)T' -1
  [[ -d $dir/work ]] || persist make_directories "$index"
  ((index % 64 != 32)) || make_directories $((index + 32))
  while start_member && judge_end; do :; done
}

# record STATE CODE REASON
record() { write_line $((++step)) "$@" || persist write_line "$step" "$@"; }

# Fails if the member was not started.
start_member() {
  record RUNNING - -
  read_cancelled || persist read_cancelled
  [[ $skipped != *" $index "* ]] || { record INTERRUPTED - not_started; return 1; }
  [[ -n $secrets || -z $has_secrets ]] || { record FAILED_PRECHECKS - no_files; return 1; }
  [[ -z $stopping ]] || return
  began=$SECONDS
  run_member
}

# Succeeds if the member is to start again.
judge_end() {
  # Only one that has run for a second can have been told to end.
  ((SECONDS == began)) || read_cancelled
  [[ $skipped != *" k$index "* ]] || { record CANCELLED - cancelled; return 1; }
  # A member that saves its state and exits with 0 has not succeeded.
  [[ -z $stopping ]] || return
  [[ -z $max_silence || ! -e $job/hung-$pid ]] || { rm -f "$job/hung-$pid"; code=124; judge_failure hang; return; }
  ((code)) || { judge_success; return 1; }
  judge_failure exit
}

# Neighbours in a grid fail together, so a node on which the task has worked is given more tries.
judge_success() {
  streak=0 bad_streak=20
  [[ ! -e $streak_file ]] || rm -f "$streak_file"
  record SUCCEEDED 0 exit
}

# judge_failure REASON
judge_failure() {
  local reason=$1 how="failed with exit code $code"
  [[ $reason != hang ]] || how=hung
  ! lacked_memory "$began" "$code" || reason=out_of_memory
  [[ $reason != hang && " $free_codes " == *" $code "* ]] || ((errors++ < max_errors)) || { record FAILED "$code" "$reason" && judge_node; return 1; }
  again=$((again + 1)) step=$((step < 99000 ? step : 99000))
  echo "tow: it $how; recovery $((turn + again))" >>"$dir/run-0.log"
  ((SECONDS - began >= 10)) || nap $((again < 30 ? again : 30))
  return 0
}

# After several failures in a row, the worker stops, unless the task fails on other nodes too or there is none to try.
# `streak` counts this lane's, and $streak_file has a character for each of all the lanes'.
judge_node() {
  local node=${me#*.*.*.*.} stem=$pool/failing/${launch##*/} earlier failures
  [[ -z $excused ]] || return 0
  printf x >>"$streak_file"
  read -r failures <"$streak_file"
  ((++streak, ${#failures} >= 3)) || return 0
  # A replacement that has come to the same node was kept off it in vain.
  for earlier in "$stem.${me%%.*}".*".$node"; do [[ $earlier == *'*'* || $earlier == "$stem.$me" ]] || excused=1; done
  true >"$stem.$me"
  [[ -n $excused ]] || ! is_task_at_fault || excused=1
  [[ -z $excused ]] || return 0
  if ((streak > 1 && ${#failures} >= bad_streak)); then
    echo "tow: ${#failures} jobs in a row failed on $node, and none are known to fail like that elsewhere, so this worker stops" >&2
    exit "$BAD_NODE"
  fi
  nap 1
}

is_task_at_fault() {
  local name
  local -A failing=() known=() here=()
  for name in "$stem".* "$pool"/workers/[0-9]*; do
    [[ $name != *'*' ]] || continue
    [[ $name != "$stem".* ]] || { name=${name#"$stem".} && failing[${name#*.*.*.*.}]=1; }
    name=${name##*/}
    known[${name#*.*.*.*.}]=1
    [[ ${name#*.*.*.*.} != "$node" ]] || here[${name%%.*}]=1
  done
  ((${#here[@]} > siblings || (${#failing[@]} > 1 && ${#failing[@]} * 2 > ${#known[@]})))
}

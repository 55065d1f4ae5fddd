# shellcheck shell=bash
# A managed job's state is the name of one empty file in $states, as script/protocol/state_file.rs describes it, so
# that one listing tells of a thousand jobs. Names are never looked up, so no host remembers missing one.

# pause SECONDS: ends the script as soon as Slurm has interrupted the job, since KILL soon follows. A trap runs
# during `wait`, but not during a command.
pause() {
  sleep "$1" &
  [[ -n ${interrupted:-} ]] || wait $!
  [[ -z ${interrupted:-} ]] || { kill $! 2>/dev/null; exit 143; }
}

# record_state STATE [CODE [REASON]]
record_state() {
  local old=$state_file now rank=''
  printf -v now '%(%s)T' -1
  [[ $1 != RUNNING || $started != 0 ]] || started=$now
  state_file=$states/$own.$((++serial)).$1.$((restarts + again)).$again.$errors.$slots.$started.$now.${2:--}.${3:--}
  [[ $1 != FAILED* || ${2:--} == - || ($SLURM_JOB_NUM_NODES == 1 && -z ${job_hosts:-}) ]] || rank=${failed_rank:-}
  # A name has at most 255 bytes.
  while [[ ${#avoided} -gt 100 && $avoided == *,* ]]; do avoided=${avoided%,*}; done
  [[ -z $rank${avoided:-} ]] || state_file+=.${rank:--}.${avoided:-}
  # A rename needs no inode, and neither does Slurm's log, which is open already.
  ! is_final "$1" || printf '\ntow-state %s\n' "${state_file##*/}" >&"$slurm_log"
  { [[ -n $old ]] && mv -T "$old" "$state_file" 2>/dev/null; } || : >"$state_file" || state_file=$old
}

# A job that cannot see what it or an earlier task has done must not guess.
await_states() {
  local tries=60
  until true <"$states/" || { is_absent "$states" && [[ -d $launch ]] && mkdir -p "$states"; }; do
    ((tries--)) || finish FAILED_PRECHECKS - no_files
    pause 5
  done
}

# state_of MEMBER.TASK: sets `state` to that of its newest attempt, and `found` to the file.
state_of() {
  local file a n s newest=-1
  state='' found=''
  for file in "$states/$1".*; do
    IFS=. read -r _ _ a n s _ <<<"${file##*/}"
    [[ -n $s ]] && ((a * 1000000 + n > newest)) && newest=$((a * 1000000 + n)) state=$s found=$file
  done
}

is_final() { [[ $1 == SUCCEEDED || $1 == FAILED* || $1 == CANCELLED ]]; }

# claim_submission TAG: ends the script if that submission was given up, since it may have been made again.
claim_submission() {
  local file
  for file in "$launch"/states/void-*; do
    [[ ${file##*/void-} != "$1" ]] || { rm -f "$state_file" && exit 1; }
  done
  # The answer of sbatch may never have reached the computer that waits for it.
  file=$launch/slurm/$1
  [[ -s $file.id || ! -e $file.members ]] || echo "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" >"$file.id"
}

# The file `expected` has the number of all the runs here, and then that of each thousand.
is_last() {
  local expected
  mapfile -t expected <"$launch/expected" && (($(count_ended "$states") >= expected[shard + 1])) &&
    (($(count_ended "$launch"/states{,/more/*}) >= expected[0]))
}

count_ended() { printf '%s\0' "$@" | xargs -0 ls -f 2>/dev/null | grep -cE '\.(SUCCEEDED|FAILED[A-Z_]*|CANCELLED)\.'; }

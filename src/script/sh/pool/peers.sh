# shellcheck shell=bash
# How a pool's workers outlive each other, so that no member is lost and none runs in two places at once.
#
# Each rewrites its file in `workers` six times a minute. One that can neither do that nor hear from Slurm that it
# still runs ends its members within half a minute. Another takes its claims only when Slurm has said that it does
# not run, and its file has then stood still for three quarters of a minute. No two clocks are compared.

# By worker: what its file last had and since when, when Slurm first said that it is gone, and the empty claims found then.
declare -A last_beat=() beat_since=() dead_since=() empty_claims=()

# Returns 0 if Slurm has this very start of the job as running, 1 if not, and 2 if it does not say.
is_current() {
  local answer
  answer=$(timeout $((minute / 6 + 1)) squeue --noheader --states=all --jobs="$self" --Format='State:0 ,RestartCnt:0' 2>&1) ||
    [[ $answer == *'Invalid job id'* ]] || return 2
  [[ $answer == "RUNNING $restarts" || $answer == "SUSPENDED $restarts" ]]
}

# It touches no file itself, since storage that does not answer would hold it up.
keep_lease() {
  local news
  trap '' TERM
  hash timeout squeue
  exec 6< <(beat)
  while kill -0 "$driver"; do
    read -r -u 6 -n 1 -t $((minute / 3)) news && [[ $news == + ]] && continue
    if [[ $news == - ]] || ! is_current; then break; fi
  done
  echo fence >&3
} 2>/dev/null

# Prints + for each beat that was stored, and - if another worker has taken over.
beat() {
  local count=0
  while sleep $((minute / 6)) && kill -0 "$driver"; do
    if true <"$pool/workers/$me"; then
      ! echo $((++count)) >"$pool/workers/$me" || printf + || return
    elif is_absent "$pool/workers/$me"; then
      printf -
      return
    fi
  done
}

watch_peers() {
  local round=0 roster
  trap '' TERM
  while kill -0 "$driver" 2>/dev/null; do
    look_at_peers silent
    ((round++ % 6 != 1)) || note_shared_writes
    # Every worker reads every other's file, so a large pool looks less often.
    roster=("$pool"/workers/*)
    sleep $((minute / 12 + 1 + ${#roster[@]} / 4))
  done
}

# look_at_peers silent|all: takes over from those that are dead. The word says which ones Slurm is asked about.
# Fails if it could not tell of some.
look_at_peers() {
  local peer beat suspects=() running id count status=0
  local -A present=()
  true <"$pool/workers/" || return
  for peer in "$pool"/workers/[0-9]*; do
    [[ $peer != *'*' && ${peer##*/} != "$me" ]] || continue
    beat=$(<"$peer") 2>/dev/null || { is_absent "$peer" || status=1; continue; }
    peer=${peer##*/}
    present[$peer]=1
    if [[ ${last_beat[$peer]-none} != "$beat" ]]; then
      last_beat[$peer]=$beat beat_since[$peer]=$SECONDS
      unset "dead_since[$peer]"
    fi
    if [[ -z ${dead_since[$peer]:-} ]]; then
      [[ $1 == silent ]] && ((SECONDS - ${beat_since[$peer]} < minute / 3)) || suspects+=("$peer")
    elif ((SECONDS - ${dead_since[$peer]} >= minute * 3 / 4)); then
      # A claim that is still empty after that long is no living worker's.
      if abandoned=${empty_claims[$peer]:-} hand_back "$peer" node_failure; then
        unset "dead_since[$peer]"
      else
        dead_since[$peer]=$SECONDS empty_claims[$peer]=$(list_empty_claims "$peer")
      fi
    fi
  done
  for peer in "${!dead_since[@]}"; do [[ -n ${present[$peer]:-} ]] || unset "dead_since[$peer]"; done
  ((${#suspects[@]})) || return $status
  running=$'\n'$(timeout 20 squeue --noheader --all --array --user="$UID" --states=RUNNING,SUSPENDED,STOPPED,CONFIGURING \
    --Format='JobArrayID:0 ,RestartCnt:0')$'\n' || return
  # An answer that lacks this worker itself proves nothing.
  [[ $running == *$'\n'"$self $restarts"$'\n'* ]] || return
  for peer in "${suspects[@]}"; do
    IFS=. read -r _ _ count id _ <<<"$peer"
    beat_since[$peer]=$SECONDS
    [[ $running == *$'\n'"$id $count"$'\n'* ]] || dead_since[$peer]=$SECONDS empty_claims[$peer]=$(list_empty_claims "$peer")
  done
  return $status
}

# last_entries WORKER: the entry that each of its lanes had last. Only there can it have a member that has not ended.
# `tac` would need /tmp, which a site may take away as soon as a job is ending.
last_entries() (
  set -o pipefail
  read_optional "$pool/lanes/$1" | sed -n 's/.*lane \(.*\) \.$/\1/p' | nl -w 1 -s ' ' | sort -nr | sort -snu -k 2,2 | cut -d ' ' -f 3 | sort -u
)

list_empty_claims() (
  for entry in $(last_entries "$1"); do
    read_entry "$entry"
    find "$batch" -name "*.$turn" -empty -printf "$tag.%f " 2>/dev/null
  done
)

# hand_back WORKER REASON: queues the members again that it claimed and did not end, and strikes it off. None of its
# processes may be left. Fails if a claim is empty and not among $abandoned, since that may be its own. Safe to repeat.
hand_back() (
  status=0 writer=for-$me
  # Before 5.1, bash keeps a here-string in a file.
  { : <<<''; } 2>/dev/null || TMPDIR=$pool
  entries=$(last_entries "$1") || exit
  for entry in $entries; do
    (read_entry "$entry" && { is_batch_gone || hand_back_entry "$@"; }) || status=1
  done
  ((status == 0)) && rm -f "$pool/workers/$1" "$pool/lanes/$1"
)

# After `clean` or a purge, none of its members can run again.
is_batch_gone() { is_absent "$batch" || is_absent "$launch/slurm/$tag.members" || is_absent "$launch/batch-0.sh"; }

hand_back_entry() {
  local claims empty file line serial status=0 indexes=()
  local -A last_lines=()
  cd "$batch" && read_members || return
  can_list . || return
  claims=$(files=(./*."$turn") && [[ ${files[0]} == *'*'* ]] || grep -lFx -- "$1" "${files[@]}") || (($? == 1)) || return
  empty=$(find . -name "*.$turn" -empty) || return
  # A living worker fills its claim at once.
  [[ -z $empty ]] || { sleep 0.2 && empty=$(for file in $empty; do [[ -n $(<"$file") ]] || echo "$file"; done); }
  for file in $empty; do
    if [[ " ${abandoned:-}" == *" $tag.${file#./} "* ]]; then claims+=" $file"; else status=1; fi
  done
  for file in $claims; do
    index=${file#./} && index=${index%.*}
    ((index < first_index || index >= first_index + count)) || indexes+=("$index")
  done
  ((${#indexes[@]})) || return $status
  # It may have handed some back itself. A line counts as the daemon reads it: if it has its end, and from its last `job`.
  line=$(for file in "$1" "for-$1"; do read_optional "$launch/journals/$file" && echo ' cut' || exit; done) || return
  while read -r line; do
    line=${line##*job }
    serial=${line#*.*.*.} serial=${serial%%.*}
    [[ $line == *' cut' ]] || ((serial / 100000 != turn)) || last_lines[${line%.*.*.*.*.*.*.*.*.*.*}]=$line
  done < <(grep -aF -f <(for index in "${indexes[@]}"; do choose_member && echo "job $member.0.$attempt."; done) <<<"$line")
  for index in "${indexes[@]}"; do
    choose_member
    line=${last_lines[$member.0.$attempt]:-}
    [[ $line =~ \.(SUCCEEDED|FAILED|CANCELLED|INTERRUPTED) ]] || (hand_back_member "$line" "$2") || status=1
  done
  return $status
}

# hand_back_member LAST_LINE REASON: one that no time limit is enough for, or that takes its workers along, ends here.
# The units of `losses` count its lost workers, and the tens the times that it got only the rest of a slot.
hand_back_member() {
  local since=0 now is_late
  [[ -z $1 ]] || IFS=. read -r _ _ _ _ _ _ again errors slots started since _ <<<"$1"
  printf -v now '%(%s)T' -1
  # shellcheck source=/dev/null
  . "$launch/batch-0.sh" || return
  case $2 in
    timeout)
      # Workers that are kept could pass it back and forth for ever, each in the middle of its slot.
      is_late=$((since - ready_at > (now - ready_at) / 10 + 2 && losses < 200))
      ((since == 0 || (is_late && (losses += 10)) || slots++ < max_slots)) || { write_line 99999 FAILED - timeout; return; }
      ;;
    node_failure | no_workers) ((++losses % 10 < 5)) || { write_line 99999 FAILED - "$2"; return; } ;;
  esac
  post_again && write_line 99999 INTERRUPTED - "$2"
}

# shellcheck shell=bash
# A part of dispatcher.sh: one start of a member, in a directory of its own.

# open_starter CPUS MEMORY THOUSANDTHS POSITION...: with its stdin on descriptor 5, and its stdout on 4.
open_starter() {
  local text shell=$member_shell
  has_gpus=$(($# > 3))
  [[ -n $needs_own_shell || $member_shell != "$own_bash" ]] || shell=
  printf -v text '%s=%q\n' tow_first "$first" tow_lane "$lane" tow_mark $((marker * 10 ** 10 + lane * 10 ** 7 + 1)) tow_shell "$shell" \
    tow_task "$task_variables" tow_secrets "$secrets" tow_options "$(<"$job/options.sh")"
  text=$(printf 'unset LC_ALL\n%s\n. %q\n%s\n. %q' "$text" "$batch/variables" "$(describe_share "$@")" "$job/functions.sh")
  coproc { exec "$own_bash" -c "$starter" "$launch/run.sh" 5< <(echo "$text"); }
  exec 4<&"${COPROC[0]}" 5>&"${COPROC[1]}"
}

# Prints the commands that export the variables of this lane's members. The task's may have the name of any of the lane's.
describe_share() {
  local IFS=, own_cpus=$1
  ((own_cpus)) || own_cpus=$((has_gpus ? cpus * ($# - 3) * $3 / gpus / 1000 : 1))
  set -- "${*:4}" $(($# - 3)) $((own_cpus ? own_cpus : 1)) $((port + lane)) "$gpus" "$launch"
  export -n LC_ALL
  eval "$inherited" 2>/dev/null
  if (($2 < $5)); then
    tow_take_gpus "$SLURMD_NODENAME:$1"
    export TOW_SHARE=$SLURMD_NODENAME:$1 TOW_OWN_NODES=$SLURMD_NODENAME SLURM_JOB_GPUS=$SLURM_STEP_GPUS
    [[ -z $TOW_TOOLS ]] || export SLURM_TASK_PROLOG=$TOW_TOOLS/own-gpus
  fi
  export SKYPILOT_NUM_GPUS_PER_NODE=$2 SLURM_CPUS_PER_TASK=$3 MASTER_PORT=$4 TOW_LAUNCH=$6
  export -n PWD OLDPWD SLURM_STEP_GPUS "${!SLURM_ARRAY_@}"
  export -p
}

# make_directories INDEX: for many members from there on, since a process costs more than a short member.
make_directories() {
  local next all=()
  for ((next = $1; next < end && next < $1 + 64; next++)); do
    [[ $skipped == *" $next "* && $next != "$index" ]] || all+=("$((first + ${batch_members[next + 2]%.*}))/work")
  done
  ((${#all[@]} == 0)) || (cd "$launch" && exec mkdir -p "${all[@]}")
}

# Sets `code`.
run_member() {
  ((turn == 0 || step > 1)) || echo "tow: recovery $((turn + again)), on ${me#*.*.*.*.}" >>"$dir/run-0.log"
  ((has_code == 0)) || persist lend_code
  ((SECONDS == noted_at)) || { note_memory_kills; noted_at=$SECONDS memory_kill_at=-1; }
  echo "$index $member" >&5 && read -r -u 4 pid code || exit "$LANE_LOST"
  [[ $code == 0 ]] || review_failure
  [[ -z $pid ]] || kill -KILL -- "-$pid" 2>/dev/null
  # What has left that group takes a search, which a stream of very short members with no GPU shares.
  if ((SECONDS != swept_at || index + 1 == end || has_gpus)); then sweep; else unswept=${unswept:-$pid}; fi
  ((has_code == 0)) || take_code_back
  return 0
}

review_failure() {
  [[ -n $code ]] || code=$pid pid=
  # With no room for its log, it has not run, and no other member would.
  [[ -e $dir/run-0.log ]] || true >>"$dir/run-0.log" || exit "$NO_FILES"
  # Slurm's TERM may have reached it just before this lane.
  [[ -n $stopping || ($code != 143 && $code != 137) ]] || sleep 0.5
}

# Ends all that the lane's members have left running.
sweep() {
  groups[1]=" ${pid:-}"
  if ((SECONDS - swept_at < 3)); then kill_marked 1 "${unswept:-$pid}"; else kill_marked 1; fi
  swept_at=$SECONDS unswept=
}

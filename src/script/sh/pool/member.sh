# shellcheck shell=bash
# A part of dispatcher.sh: one start of a member, in a directory of its own that links to the worker's copy of the code.

shopt -s extglob

# Sorts the top of that copy. A member is apt to write into an empty directory, or over a small file of results, so it
# gets its own of those. The rest is linked.
survey_code() {
  local name inside
  code_dir=$PWD linked=() copied=() emptied=()
  shopt -s dotglob nullglob
  for name in *; do
    if [[ -L $name ]]; then
      linked+=("$name")
    elif [[ -d $name ]]; then
      for inside in "$name"/* ''; do [[ $inside == */.@(gitkeep|gitignore|keep) ]] || break; done
      if [[ -z $inside ]]; then emptied+=("$name"); else linked+=("$name"); fi
    elif [[ -f $name && $name == *.@(json|jsonl|csv|tsv|txt|log|out) ]] && (($(wc -c <"$name") <= 262144)); then
      copied+=("$name")
    else
      linked+=("$name")
    fi
  done
  shopt -u dotglob nullglob
}

# describe_share CPUS MEMORY THOUSANDTHS POSITION...: sets `share_variables` to shell text for the lane's members.
describe_share() {
  local IFS=, own_cpus=$1
  has_gpus=$(($# > 3))
  ((own_cpus)) || own_cpus=$(($# > 3 ? cpus * ($# - 3) * $3 / gpus / 1000 : 1))
  share_variables=$(
    set -- "${*:4}" $(($# - 3)) $((own_cpus ? own_cpus : 1)) $((port + lane)) "$gpus"
    export -n LC_ALL
    eval "$inherited" 2>/dev/null
    if (($2 < $5)); then
      tow_take_gpus "$SLURMD_NODENAME:$1"
      export TOW_SHARE=$SLURMD_NODENAME:$1 TOW_OWN_NODES=$SLURMD_NODENAME SLURM_JOB_GPUS=$SLURM_STEP_GPUS
      [[ -z $TOW_TOOLS ]] || export SLURM_TASK_PROLOG=$TOW_TOOLS/own-gpus
    fi
    export SKYPILOT_NUM_GPUS_PER_NODE=$2 SLURM_CPUS_PER_TASK=$3 MASTER_PORT=$4
    export -n PWD OLDPWD SLURM_STEP_GPUS "${!SLURM_ARRAY_@}"
    export -p
  )
}

# One process makes the directories of many members, since that costs as much as a short member itself.
make_directory() {
  local next all=()
  if [[ ! -d $dir/work ]]; then
    for ((next = index; next < end && next < index + 64; next++)); do
      [[ $skipped == *" $next "* && $next != "$index" ]] || all+=("$launch/$((first + ${batch_members[next + 2]%.*}))/work")
    done
    mkdir -p "${all[@]}" || return
  fi
  true >>"$dir/run-0.log"
}

# Sets `code`. The member runs in the foreground, since bash may lose the status of a child that ends as a signal
# interrupts `wait`.
run_member() {
  local pid=''
  ((turn == 0 || step > 1)) || echo "tow: recovery $((turn + again)), on ${me#*.*.*.*.}" >>"$dir/run-0.log"
  persist link_code
  ((SECONDS == noted_at)) || { note_memory_kills; noted_at=$SECONDS memory_kill_at=-1; }
  # In a process group of its own, for a script that ends with `kill 0`.
  set -m
  { (become_member >>"$dir/run-0.log" 2>&1); } 2>/dev/null
  code=$?
  set +m
  # Slurm's TERM may have reached it just before this lane.
  [[ -n $stopping || ($code != 143 && $code != 137) ]] || sleep 0.5
  ! read -r -t 0 -u 4 || { read -r -u 4 pid && kill -KILL -- "-$pid" 2>/dev/null; }
  groups[1]=" $pid"
  # What has left that group takes a search, which a stream of very short members with no GPU shares.
  if ((SECONDS != swept_at || index + 1 == end || has_gpus)); then
    if ((SECONDS - swept_at < 3)); then kill_marked 1 "${swept_pid:-$pid}"; else kill_marked 1; fi
    swept_at=$SECONDS swept_pid=$pid
  fi
  unlink_code
}

# The task's variables come last, since they may have the name of any of the lane's.
become_member() {
  echo "$BASHPID" >&4
  echo "runs $lane $BASHPID $index $((first + member))" >&3
  exec 3>&- 4>&-
  set_mark $((lane * 10 ** 7 + 1))
  cd "$dir/work" || exit
  # shellcheck disable=SC2016
  set -- "$share_variables" "$launch" "$member" $((first + member)) "$task_variables${tow_variables[index]}$secrets" \
    "$member_shell" -c '. "$TOW_JOB/prelude.sh"; . "$0"' "$launch/run.sh"
  export -n LC_ALL OLDPWD
  eval "$1"
  export TOW_LAUNCH=$2 TOW_MEMBER=$3 TOW_MANAGED=$4 SLURM_SUBMIT_DIR=$PWD
  eval "$5"
  exec "${@:6}"
}

# What the member has made in an earlier start stands.
link_code() {
  local name links=("${linked[@]}") copies=("${copied[@]}")
  ((${#linked[@]} + ${#copied[@]} + ${#emptied[@]})) || return 0
  if ((turn + attempt + again)) || [[ $linked_in == "$dir" ]]; then
    unlink_code
    links=() copies=()
    for name in "${linked[@]}"; do [[ -e $dir/work/$name || -L $dir/work/$name ]] || links+=("$name"); done
    for name in "${copied[@]}"; do [[ -e $dir/work/$name || -L $dir/work/$name ]] || copies+=("$name"); done
  fi
  linked_in=$dir
  { ((${#links[@]} == 0)) || ln -s "${links[@]/#/"$code_dir"/}" "$dir/work"; } &&
    { ((${#copies[@]} == 0)) || cp -p "${copies[@]/#/"$code_dir"/}" "$dir/work"; } &&
    { ((${#emptied[@]} == 0)) || mkdir -p "${emptied[@]/#/"$dir"/work/}"; }
}

# Leaves only what the member has written.
unlink_code() {
  local name own=$dir/work unwanted=()
  for name in "${linked[@]}"; do
    # One from an earlier worker leads into that one's copy.
    [[ ! -L $own/$name ]] || [[ ! $own/$name -ef $code_dir/$name && $(readlink "$own/$name") != */sky_workdir/"$name" ]] || unwanted+=("$own/$name")
  done
  for name in "${copied[@]}"; do [[ ! -f $own/$name || $own/$name -nt $code_dir/$name ]] || unwanted+=("$own/$name"); done
  ((${#unwanted[@]} == 0)) || rm -f "${unwanted[@]}"
  ((${#emptied[@]} == 0)) || rmdir "${emptied[@]/#/"$own"/}" 2>/dev/null
}

# shellcheck shell=bash
# The entries of a pool's queue and the lines of a journal, as script/protocol/pool.rs describes them.
# $pool is the pool's directory, and $all_launches the one that has every launch's.

# read_entry NAME: sets a variable for each of its fields, and the directories `launch` and `batch`.
read_entry() {
  local IFS=.
  # shellcheck disable=SC2086
  set -- $1
  launch=$all_launches/$2 tag=$3 first_index=$4 count=$5 turn=$6 wants_gpus=$7 wants_cpus=$8 wants_memory=$9
  again=${10} errors=${11} slots=${12} started=${13} losses=${14} batch=$launch/batches/$3
}

# Sets `queued` to the entries' names, in the order in which they are taken. Fails if they cannot be read.
list_queue() {
  queued=()
  true <"$pool/queue/" || return
  queued=("$pool"/queue/[0-9]*)
  [[ ${queued[0]} != *'*' ]] || queued=()
  queued=("${queued[@]##*/}")
}

# Reads the batch's members, for `choose_member`.
read_members() { read -ra batch_members <"$launch/slurm/$tag.members" || ((${#batch_members[@]})); }

choose_member() { member=${batch_members[index + 2]%.*} attempt=${batch_members[index + 2]#*.}; }

# Puts the member at $index in the front of the queue, for its next turn. Safe to repeat, since that turn has one claim.
post_again() {
  true >"$pool/queue/0.${launch##*/}.$tag.$index.1.$((turn + 1)).$wants_gpus.$wants_cpus.$wants_memory.$again.$errors.$slots.$started.$losses"
}

# write_line STEP STATE CODE REASON: STEP counts the lines of this turn. Closing the file makes NFS send the line.
write_line() {
  printf 'job %s.0.%s.%s.%s.%s.%s.%s.%s.%s.%(%s)T.%s.%s\n' "$member" "$attempt" $((turn * 100000 + $1)) "$2" \
    $((turn + again)) "$again" "$errors" "$slots" "$started" -1 "$3" "$4" >>"$launch/journals/$writer"
}

# Sets `is_allowed`, `is_kept`, `idle_seconds` and `siblings` from the file $size_file. If that cannot be read, they stay.
read_size() {
  local seconds kept allowed
  { read -r seconds && read -r kept && read -r allowed; } 2>/dev/null <"$size_file" || return 0
  is_allowed='' is_kept='' idle_seconds=$seconds
  [[ " $kept " != *" ${me%%.*} "* ]] || is_kept=1
  [[ " $allowed " != *" ${me%%.*} "* ]] || is_allowed=1
  allowed=${allowed//[0-9]/}
  siblings=${#allowed}
}

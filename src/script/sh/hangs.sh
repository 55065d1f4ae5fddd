# shellcheck shell=bash
# A managed job's `max_silence`, in seconds. Each worker tells the sizes of its ranks' logs, and a job whose logs have
# not grown for that long is examined and ended. `suspects` then has the nodes to keep off, as bad_nodes.sh takes them.

silent_for=0 listened_at=0 log_sizes=() is_ending_hang=''

# note_log_sizes NODE SIZE...
note_log_sizes() {
  [[ ${log_sizes[$1]} == "$*" ]] || silent_for=0
  log_sizes[$1]=$*
}

# At each tick. Those come every five seconds, so a longer gap is a suspension or a wait for storage, which does not count.
listen_for_silence() {
  local gap=$((SECONDS - listened_at))
  listened_at=$SECONDS
  ((${max_silence:-0})) && [[ -z $is_ending_hang ]] || return 0
  is_running || { silent_for=0 && return; }
  # The last five seconds have not been heard of yet.
  (((silent_for += gap < 10 ? gap : 10) >= max_silence + 5)) || return 0
  silent_for=0 is_ending_hang=1
  end_hang
  is_ending_hang=
}

is_running() { [[ ${jobs[1.running]:-0} != 0 && -z ${jobs[1.stopping]}${interrupted:-} ]]; }

end_hang() {
  local id=1 verdicts quiet_first index until
  # Before anything is added to the logs. One that cannot be written may be all that is silent.
  list_by_silence
  printf '\ntow: no rank has printed anything for %s s, so the job counts as hung\n' "$max_silence" 2>/dev/null \
    >>"$hold/jobs/1/${jobs[1.phase]}-0.log" || return 0
  ask_workers examine 1
  is_running || return 0
  suspect_after_hang
  blame_job 1 hang
  jobs["$id.stopping"]=1
  ask_workers dump_stacks 1
  tell_workers stop 1 TERM 5
  # A process that a driver holds cannot even be killed.
  until=$((SECONDS + ${TOW_RUNNER_MINUTE:-60}))
  while [[ ${jobs[1.running]:-0} != 0 ]] && ((SECONDS < until)); do next_event; done
  [[ ${jobs[1.running]:-0} == 0 ]] || for index in "${!nodes[@]}"; do node_lost "$index"; done
}

# Sets `quiet_first` to the nodes that still have a rank running, by when they last printed.
list_by_silence() {
  local rank places index last_words=()
  # shellcheck disable=SC2206
  places=(${jobs[1.places]})
  for rank in "${!places[@]}"; do
    [[ ${ranks[1.$rank]} != running ]] || last_words+=("${jobs[1.phase]}-$rank.log")
  done
  quiet_first=()
  for rank in $(cd "$hold/jobs/1" && ls -t -r "${last_words[@]}" 2>/dev/null); do
    rank=${rank#*-} && index=${places[${rank%.log}]%:*}
    [[ " ${quiet_first[*]} " == *" $index "* ]] || quiet_first+=("$index")
  done
}

# Ranks wait for the one that is stuck, and their GPUs spin while they do.
suspect_after_hang() {
  local sign index found
  for sign in '' faulty stuck idle; do
    found=()
    for index in "${quiet_first[@]}"; do [[ ${verdicts[index]} != "$sign" ]] || found+=("$index"); done
    ((${#found[@]} > 0 && ${#found[@]} < ${#quiet_first[@]})) || continue
    [[ $sign == idle && " ${verdicts[*]} " != *' busy '* ]] || { suspects=("${found[@]}") && return; }
  done
  suspects=("${quiet_first[@]}")
}

# shellcheck shell=bash
# A managed job that is to run again goes elsewhere if a node seems to be at fault. `suspects` has the indexes of such
# nodes, the likeliest first, and `avoided` the names of those that it keeps off.

MOST_SUSPECTS=4
suspects=() failed_on='' verdicts=()

# ask_workers REQUEST...: sets `verdicts`, by node. One that does not answer in time has none.
ask_workers() {
  local until=$((SECONDS + ${TOW_RUNNER_MINUTE:-60} / 2 + 10))
  verdicts=()
  tell_workers "$@"
  while ((${#verdicts[@]} < ${#nodes[@]} && SECONDS < until)) && [[ $workers_are == up && -z ${interrupted:-} ]]; do next_event; done
}

# leave_bad_nodes REASON: after a failure that is to be recovered. It returns if the job stays where it is.
leave_bad_nodes() {
  local why='it hung' reason=$1 last=$failed_on index
  failed_on=
  if [[ $reason == exit ]]; then
    failed_on=$failed_node
    find_faulty_gpus
    why='a GPU has failed' reason=gpu_fault
    [[ ${#suspects[@]} != 0 || $failed_on != "${last:-none}" ]] || suspects=("$failed_on") why='it failed twice in a row there' reason=bad_node
  fi
  set -- "${suspects[@]}"
  suspects=()
  (($#)) && [[ -z ${interrupted:-} ]] || return 0
  # With no clear sign, a small job leaves all its nodes.
  (($# == 1 || $# > MOST_SUSPECTS)) || keep_off "$@"
  keep_off "$1"
  note "it stays on ${nodes[$1]} though $why, since Slurm could not requeue it to other nodes"
}

find_faulty_gpus() {
  local index signs='uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|GPU requires reset'
  ((gpus_per_node)) || return 0
  ask_workers examine 1 gpus
  for index in "${!verdicts[@]}"; do [[ ${verdicts[index]} != faulty ]] || suspects+=("$index"); done
  # A card may be readable again by now. An earlier start's words are in the same log.
  [[ ${#suspects[@]} != 0 || -z $failed_node ]] ||
    ! tail -n 100 "$hold/jobs/1/run-$failed_rank.log" 2>/dev/null | sed '/^tow: .*recovery [0-9]/{h;d}; H; $!d; x' | grep -aqiE "$signs" ||
    suspects=("$failed_node")
}

# keep_off NODE...: requeues the job away from them, unless it could then never start.
keep_off() {
  local index names='' details excluded='ExcNodeList=([^ (]*)'
  for index; do names+=,${nodes[index]}; done
  names=${names#,}
  details=$(timeout 10 scontrol --oneliner show job "$SLURM_JOB_ID") && [[ $details == *' Requeue=1 '* && $details =~ $excluded ]] || return
  excluded=${BASH_REMATCH[1]:+${BASH_REMATCH[1]},}$names
  timeout 30 sbatch --test-only --exclude="$excluded" "$batch_script" &>/dev/null || return
  avoided=$names${avoided:+,$avoided}
  requeue "it is requeued away from ${names//,/, }, since $why" "$reason" "$excluded"
}

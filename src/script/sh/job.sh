# shellcheck shell=bash
# run_job ID NODE_INDEX...: runs a job's setup and then its run script, one step per node.
# Needs load_job first, and the job's inbox open on descriptor 4. Sets `outcome` and `code`,
# and `signalled` to the signals that came from outside.
run_job() {
  local id=$1 index last='' count=0 ips='' all=() firsts=() overlap=(--overlap --cpus-per-task="$cpus")
  local -a hosts=("${@:2}") how=("${overlap[@]}")
  local -a codes=()
  local cancelled='' failed_rank='' announced='' visible=$gpus_per_node
  for index in "${hosts[@]}"; do
    # Several ranks may share a node.
    [[ $index == "${last:-}" ]] || ips+=${ips:+$'\n'}${addresses[index]} count=$((count + 1)) firsts+=("${#all[@]}")
    last=$index
    all+=("${#all[@]}")
  done
  if ((job_gpus)) && [[ -n $gres && -z $job_whole ]]; then
    # Without --mem=0 and a share of the CPUs, steps take the job's own and run one at a time.
    how=(--exact --gres="$gres:$job_gpus" --cpus-per-task=$((job_cores < cores ? job_cores * cpus_per_core : cpus)) --mem=0)
    visible=$job_gpus
  fi
  export TOW_JOB=$hold/jobs/$id TOW_IPS=$ips TOW_NODES=$count
  export TOW_PORT=$((20000 + (SLURM_JOB_ID * 101 + id) % 12007))
  code=0 outcome=FAILED_SETUP signalled=
  if [[ -n $job_setup ]]; then
    export TOW_GPUS=$gpus_per_node
    if [[ $job_setup == together ]]; then
      run_ranks setup "${firsts[*]}" "${overlap[@]}"
    else
      # The nodes share one directory, so the head clones and fills caches for the others.
      run_ranks setup 0 "${overlap[@]}" && run_ranks setup "${firsts[*]:1}" "${overlap[@]}"
    fi
    setup_ended
  fi
  # A setup that was told to stop may have ended early with 0.
  if ((code == 0)) && [[ -n $job_run ]] && ! { [[ -n $signalled ]] && find_cause; }; then
    export TOW_GPUS=$visible
    outcome=FAILED
    describe_share
    run_ranks run "${all[*]}" "${how[@]}"
  fi
  ((code)) || outcome=SUCCEEDED
  [[ -z $cancelled ]] || outcome=CANCELLED code=- failed_rank=
  outcome+=" $code ${failed_rank:--}"
  for index in "${all[@]}"; do outcome+=" ${codes[index]:--}"; done
}

# Tells a job that has only some of the allocation's GPUs which are its own, for the steps that it starts.
describe_share() {
  local index held_nodes='' other_nodes=''
  ((job_gpus && (job_gpus < gpus_per_node || count < ${#nodes[@]}))) && [[ -n $gres ]] || return 0
  for index in "${!nodes[@]}"; do
    if [[ " ${hosts[*]} " == *" $index "* ]]; then held_nodes+=,${nodes[index]}; else other_nodes+=,${nodes[index]}; fi
  done
  export TOW_SHARE=$TOW_JOB TOW_OWN_NODES=${held_nodes#,} TOW_OTHER_NODES=${other_nodes#,} TOW_NODE_GRES=$gres:$gpus_per_node
}

# Returns 2 if the job cannot be read, and 1 if it does not fit.
# shellcheck disable=SC2034
load_job() {
  read -r job_nodes job_gpus job_setup job_run job_patience job_hosts <"$hold/jobs/$1/needs" || return 2
  [[ $job_setup != - ]] || job_setup=
  [[ $job_run != - ]] || job_run=
  # Several ranks on a node cannot have GPUs by a step each, so such a job takes its nodes whole.
  job_whole=
  [[ -z $job_hosts || ! -e $hold/jobs/$1/whole ]] || job_whole=1 job_gpus=$gpus_per_node
  ((job_nodes <= ${#nodes[@]} && job_gpus <= gpus_per_node)) || return
  # Where Slurm hands out no devices, a job that names GPUs has them all to itself.
  if ((job_gpus)) && [[ -z $gres ]]; then job_gpus=$gpus_per_node; fi
  job_cores=0
  ((job_gpus == 0)) || job_cores=$((cores * job_gpus < gpus_per_node ? 1 : cores * job_gpus / gpus_per_node))
}

# Runs job 1 on all the nodes.
# shellcheck disable=SC2317,SC2086
run_only_job() { run_job 1 ${job_hosts:-${!nodes[*]}}; }

# run_ranks PHASE RANKS SRUN_OPTION...: the first rank to fail sets `code`, and stops the others
# after `job_patience` seconds.
run_ranks() {
  local phase=$1 tag event rank value pid alive=0 running deadline=''
  local -a sruns=() steps=() ended=()
  codes=()
  [[ -z $cancelled${paused:-} ]] || return
  # A rank that has finished waits at this gate, so that what it left running can serve the others.
  exec 5<>"$run/gate-$id"
  exec 6<"$run/gate-$id"
  for rank in $2; do
    start_rank "$phase" "$rank" "${@:3}" 5>&- &
    alive=$((alive + 1))
  done
  exec 6<&-
  running=$alive
  while ((alive)); do
    if ! read -r -u 4 ${deadline:+-t $((deadline > SECONDS ? deadline - SECONDS : 1))} tag event rank value pid; then
      kill "${sruns[@]}" 2>/dev/null
      continue
    fi
    [[ $tag == tow ]] || continue
    case $event in
      cancel) cancelled=1 && stop_ranks ;;
      stop) stop_ranks ;;
      pause) ((running == 0)) || { paused=1 && stop_ranks "$rank" "$value"; } ;;
      signalled) [[ -n $deadline ]] || signalled+=" $value" ;;
      srun) sruns[rank]=$value ;;
      started)
        steps[rank]=$SLURM_JOB_ID.$value
        echo "$phase-$rank $pid ${addresses[hosts[rank]]}" >>"$TOW_JOB/ranks"
        [[ $announced == "$phase" ]] || phase_began "$phase"
        announced=$phase
        [[ -z $deadline ]] || scancel --quiet --signal=TERM "${steps[rank]}"
        ;;
      exited) rank_ended "$value" ;;
      gone)
        unset 'sruns[rank]'
        alive=$((alive - 1))
        [[ -n ${steps[rank]}${ended[rank]} || $code != 0 ]] || outcome=FAILED_DRIVER
        # srun's own success says nothing when the script never reported.
        rank_ended $((value ? value : 1))
        ;;
    esac
  done
  exec 5>&-
  ((code == 0)) && [[ -z $cancelled${paused:-} ]]
}

start_rank() {
  local tries=5 statuses=(0 75) shell=bash
  [[ -z ${TOW_CONTAINER:-} ]] || shell='sh'
  way_in "${nodes[hosts[$2]]}"
  while ((statuses[1] == 75 && tries--)); do
    {
      TOW_PHASE=$1 TOW_RANK=$2 srun "${step_options[@]}" --nodelist="${nodes[hosts[$2]]}" --job-name="sky-$id-$1" \
        --nodes=1 --ntasks=1 "${@:3}" "${way[@]}" "$shell" "$hold/step.sh" <&6 >"$run/inbox-$id" &
      echo "tow srun $2 $!" >&4
      wait $!
    } 2>&1 | keep_log "$TOW_JOB/$1-$2.log" "$tries"
    statuses=("${PIPESTATUS[@]}")
  done
  echo "tow gone $2 ${statuses[0]}" >&4
}

# keep_log FILE TRIES_LEFT: returns 75 if the step never began, and may well begin next time.
keep_log() {
  local tries=0 words
  trap '' TERM
  # Pyxis finds a container with lsns, which misses it now and then on a busy node.
  IFS= read -r -d $'\1' words || [[ $2 == 0 || $words != *'pyxis.so: task_init() failed'* ]] || return 75
  [[ -n $log_files ]] || { printf %s "$words" && exec cat; } >&2
  printf %s "$words" 2>/dev/null >>"$1"
  # A full disk does not stop the job, but the log says where it has a gap.
  until cat >>"$1"; do
    until printf '\ntow: output was lost here, since the log could not be written\n' >>"$1"; do
      timeout -s KILL 1 cat >/dev/null || continue
      ((tries++ < 30)) || return
      sleep 1
    done
  done 2>/dev/null
}

rank_ended() {
  [[ -z ${ended[rank]} ]] || return 0
  ended[rank]=1
  unset 'steps[rank]'
  running=$((running - 1))
  [[ -n $deadline && ($1 == 143 || $1 == 137) ]] || codes[rank]=$1
  if (($1 != 0 && code == 0)); then
    code=$1 failed_rank=$rank
    case $job_patience in
      0) stop_ranks ;;
      [1-9]*) { sleep "$job_patience" && echo 'tow stop' >&4; } 5>&- & ;;
    esac
  fi
  ((running == 0)) || return 0
  exec 5>&-
  # An srun whose slurmstepd has died would wait for ever.
  deadline=${deadline:-$((SECONDS + 90))}
}

# stop_ranks [SECONDS [SIGNAL]]: TERM first, so that a job can save its state. Ending an srun kills its step outright.
stop_ranks() {
  local other
  [[ -z $deadline ]] || return 0
  deadline=$((SECONDS + ${1:-10}))
  ((${#steps[@]} == 0)) || scancel --quiet --signal="${2:-TERM}" "${steps[@]}"
  for other in "${!sruns[@]}"; do
    [[ -n ${steps[other]}${ended[other]} ]] || kill "${sruns[other]}" 2>/dev/null
  done
}

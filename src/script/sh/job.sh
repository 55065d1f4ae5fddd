# shellcheck shell=bash
# The course of a job on the head: its phases are `setup`, perhaps on the first node before the others,
# and then `run`. A phase ends when all its ranks have exited, and their workers have closed their logs.
#
# Hooks: `on_phase ID PHASE` as a phase's first rank starts, `on_setup_end ID CODE`, and `on_job_end ID`, for which
# `outcome` is the journal's STATE CODE RANK EACH_CODE..., and `code`, `job_cause`, `signalled` and `lacked_memory` are set.
# buckets.sh adds `on_job_start ID`, `on_cancel ID`, and `on_ranks_done ID` in place of `end_job`.

# `jobs` has the fields of each job in progress as ID.FIELD, and `ranks` each rank's state as ID.RANK:
# starting, running, its exit code, or `-` if it was stopped.
declare -A jobs=() ranks=() live_jobs=() ending_jobs=()

# load_job ID: sets the job_ variables. Returns 2 if the job cannot be read, and 1 if it does not fit.
load_job() {
  read -r job_nodes job_gpus job_setup job_run job_patience job_hosts <"$hold/jobs/$1/needs" || return 2
  # Ranks that share a node all see its GPUs, so such a job takes its nodes whole.
  job_whole='' job_daemons=end job_policy=''
  [[ -z $job_hosts || ! -e $hold/jobs/$1/whole ]] || job_whole=1 job_gpus=$gpus_per_node
  [[ ! -e $hold/jobs/$1/keep-daemons ]] || job_daemons=keep
  [[ ! -e $hold/jobs/$1/policy ]] || read -r job_policy <"$hold/jobs/$1/policy" || return 2
  ((job_nodes <= ${#nodes[@]} && job_gpus <= gpus_per_node)) || return
  # Where Slurm hands out no devices, a job that names GPUs has them all to itself.
  if ((job_gpus)) && [[ -z $gres ]]; then job_gpus=$gpus_per_node; fi
}

# begin_job ID PLACE...: after load_job, with a PLACE for each of its nodes.
begin_job() {
  local id=$1 places=("${@:2}") index rank firsts='' all='' phases='' share
  if [[ -n $job_whole ]]; then
    places=()
    for index in $job_hosts; do places+=("${@:index+2:1}"); done
  elif [[ -n $job_hosts ]]; then
    places=()
    for index in $job_hosts; do places+=("$index:"); done
  fi
  for rank in "${!places[@]}"; do
    all+=,$rank
    ((rank == 0)) || [[ ${places[rank]} == "${places[rank - 1]}" ]] || firsts+=,$rank
  done
  case $job_setup in
    together) phases="setup:0$firsts " ;;
    # The nodes share one directory, so the head clones and fills caches for the others.
    head-first) phases="setup:0 ${firsts:+setup:${firsts#,} }" ;;
  esac
  [[ $job_run == - ]] || phases+="run:${all#,} "
  share=$((job_gpus < gpus_per_node ? (cores * job_gpus / gpus_per_node) * cpus_per_core : cpus))
  live_jobs[$id]=1
  jobs+=(["$id.places"]="${places[*]}" ["$id.phases"]=$phases ["$id.size"]=${#places[@]} ["$id.code"]=0
    ["$id.share"]="$job_gpus $((share ? share : cpus_per_core)) ${job_again:--}" ["$id.patience"]=$job_patience ["$id.daemons"]=$job_daemons)
  [[ -z $job_policy ]] || policies+=(["$id"]=$job_policy)
  "${on_job_start:-:}" "$id"
  next_phase "$id"
}

next_phase() {
  local id=$1 next=${jobs[$1.phases]%% *} rank places
  signalled=${jobs[$id.signalled]}
  [[ ${jobs[$id.phase]} != setup || ($next == setup:* && ${jobs[$id.code]} == 0) ]] || { review_setup "$id"; "$on_setup_end" "$id" "${jobs[$id.code]}"; }
  # A setup that was told to stop may have ended early with 0.
  if [[ -z $next || ${jobs[$id.code]} != 0 || -n ${jobs[$id.stopping]} ]] || { [[ -n $signalled ]] && find_cause; }; then
    "${on_ranks_done:-end_job}" "$id"
    return
  fi
  # shellcheck disable=SC2206
  places=(${jobs[$id.places]})
  jobs+=(["$id.phases"]=${jobs[$id.phases]#* } ["$id.phase"]=${next%:*} ["$id.running"]=0 ["$id.nodes"]=' ')
  for rank in "${!places[@]}"; do unset "ranks[$id.$rank]"; done
  next=${next#*:}
  for rank in ${next//,/ }; do
    ranks[$id.$rank]=starting jobs[$id.running]=$((jobs[$id.running] + 1))
    [[ ${jobs[$id.nodes]} == *" ${places[rank]%:*} "* ]] || jobs[$id.nodes]+="${places[rank]%:*} "
  done
  tell_workers start "$id" "${jobs[$id.phase]}" "$next" "${jobs[$id.share]}" "${places[@]}"
  [[ $workers_are == up ]] || workers_lost
}

# remark ID WORDS: for whoever reads the job's log.
remark() {
  if [[ -n $TOW_LOG_FILES ]]; then echo "tow: $2" >>"$hold/jobs/$1/run-0.log"; else echo "tow: $2" >&2; fi
}

review_setup() {
  local line
  if ((jobs[$1.code] == 0)); then
    line=$(grep -asm 1 -oE '[^ :]+: (command )?not found$' "$hold/jobs/$1/setup-0.log") || return 0
    remark "$1" "warning: setup passed, though it did not find \`${line%%:*}\`; without \`set -e\`, only its last command counts"
  elif ((jobs[$1.failed_rank] > 0)) && [[ -z ${TOW_NODE_DIRS:-}${jobs[$1.driver_failed]}${jobs[$1.cancelled]} ]]; then
    remark "$1" "hint: setup failed only on a later node. The nodes share their workdir and home; to give each its own, launch with --config slurm.node_workdirs=true${allocation:+ after \`tow down $allocation\`}"
  fi
}

# job_started ID RANK PID
job_started() {
  local places phase=${jobs[$1.phase]} whereabouts=''
  # srun holds a worker's next line back for 40 ms, unless the last has had an answer.
  [[ ${jobs[$1.announced]} == "$phase" ]] || tell_workers noted
  # shellcheck disable=SC2206
  places=(${jobs[$1.places]})
  ranks[$1.$2]=running
  [[ -n ${jobs[$1.announced]} || -z ${allocation:-} ]] || whereabouts="places ${places[*]}"$'\n'
  echo "$whereabouts$phase-$2 $3 ${addresses[${places[$2]%:*}]}" >>"$hold/jobs/$1/ranks"
  [[ ${jobs[$1.announced]} == "$phase" ]] || "$on_phase" "$1" "$phase"
  jobs[$1.announced]=$phase
}

# job_exited ID RANK CODE [CAUSE]: the first rank to fail gives the job its code, and stops the others.
job_exited() {
  local id=$1 was=${ranks[$1.$2]} daemons=${jobs[$1.daemons]}
  [[ $was == starting || $was == running ]] || return 0
  ranks[$id.$2]=$3 jobs[$id.running]=$((jobs[$id.running] - 1))
  [[ -z ${jobs[$id.stopping]} || ($3 != 143 && $3 != 137) ]] || ranks[$id.$2]=-
  [[ ${4:-} != out_of_memory ]] || jobs[$id.lacked_memory]=1
  if (($3 != 0 && jobs[$id.code] == 0)); then
    jobs[$id.code]=$3 jobs[$id.failed_rank]=$2
    [[ $was == running && ${4:-} != lost ]] || jobs[$id.driver_failed]=1
    ((jobs[$id.running] == 0)) || case ${jobs[$id.patience]} in
      0) stop_job "$id" ;;
      [1-9]*) { sleep "${jobs[$id.patience]}" && echo "overdue $id" >&3; } & ;;
    esac
  fi
  ((jobs[$id.running] == 0)) || return 0
  # Only now, so that what a finished rank left running can serve the others.
  [[ -z ${jobs[$id.stopping]} && ${jobs[$id.code]} == 0 ]] || daemons=end
  ending_jobs[$id]=1
  # When a worker dies, srun sends the others TERM. So after a TERM, every worker must show that it lives.
  if [[ ${jobs[$id.signalled]} == *TERM* && $workers_are == up ]]; then jobs[$id.nodes]=" ${!nodes[*]} " daemons+=' everyone'; fi
  tell_workers finish "$id" "$daemons"
}

# job_finished ID NODE
job_finished() {
  jobs[$1.nodes]=${jobs[$1.nodes]/ $2 / }
  [[ ${jobs[$1.nodes]} == ' ' && ${jobs[$1.running]} == 0 ]] || return 0
  unset "ending_jobs[$1]"
  next_phase "$1"
}

# stop_job ID [SECONDS [SIGNAL]]: signals it, so that it can save its state, and kills it after that long.
stop_job() {
  [[ -n ${live_jobs[$1]} && -z ${jobs[$1.stopping]} ]] || return 0
  jobs[$1.stopping]=1 ending_jobs[$1]=1
  tell_workers stop "$1" "${3:-TERM}" "${2:-10}"
}

# blame_job ID CAUSE: it has failed, however its ranks exit now. The code is that of `timeout`.
blame_job() { jobs+=(["$1.cause"]=$2 ["$1.code"]=124); }

cancel_job() {
  [[ -n ${live_jobs[$1]} ]] || return 0
  jobs[$1.cancelled]=1
  stop_job "$1"
  "${on_cancel:-:}" "$1"
}

note_signal() {
  local id
  for id in "${!live_jobs[@]}"; do
    [[ -n ${jobs[$id.stopping]} || "${jobs[$id.signalled]} " == *" $1 "* ]] || jobs[$id.signalled]+=" $1"
  done
}

# node_lost NODE: its worker will say no more of the jobs that it had.
node_lost() {
  local id rank places
  for id in "${!live_jobs[@]}"; do
    [[ ${jobs[$id.nodes]} == *" $1 "* ]] || continue
    # shellcheck disable=SC2206
    places=(${jobs[$id.places]})
    for rank in "${!places[@]}"; do
      [[ ${places[rank]%:*} != "$1" ]] || job_exited "$id" "$rank" 1 lost
    done
    [[ ${jobs[$id.signalled]} != *TERM* ]] || jobs+=(["$id.driver_failed"]=1 ["$id.code"]=$((jobs[$id.code] ? jobs[$id.code] : 143)))
    # The signal that ended the step may have reached a rank, or the reader of its log, before its worker.
    [[ ! ${jobs[$id.code]} =~ ^(137|141|143)$ || -n ${jobs[$id.lacked_memory]} ]] || jobs[$id.driver_failed]=1
    job_finished "$id" "$1"
  done
}

end_job() {
  local id=$1 rank failed_rank=${jobs[$1.failed_rank]:--}
  # shellcheck disable=SC2034 # A rendered script has no use for the cause.
  code=${jobs[$id.code]} lacked_memory=${jobs[$id.lacked_memory]} job_cause=${jobs[$id.cause]}
  if [[ -n ${jobs[$id.cancelled]} ]]; then
    outcome=CANCELLED code=- failed_rank=-
  elif ((code == 0)); then
    outcome=SUCCEEDED
  elif [[ -n ${jobs[$id.driver_failed]} ]]; then
    outcome=FAILED_DRIVER
  elif [[ ${jobs[$id.phase]} == setup ]]; then
    outcome=FAILED_SETUP
  else
    outcome=FAILED
  fi
  outcome+=" $code $failed_rank"
  for ((rank = 0; rank < jobs[$id.size]; rank++)); do
    outcome+=" ${ranks[$id.$rank]:--}"
    unset "ranks[$id.$rank]"
  done
  forget_policy "$id"
  unset {live_jobs,ending_jobs}"[$id]" "jobs[$id."{places,size,share,patience,daemons,phases,phase,announced,running,nodes}"]" \
    "jobs[$id."{code,cause,failed_rank,driver_failed,lacked_memory,signalled,stopping,cancelled}"]"
  "$on_job_end" "$id"
}

# run_alone ID: after load_job, runs it on all the nodes with all the GPUs that it names, until it ends.
run_alone() {
  local index places=() positions=''
  [[ -z $gres ]] || for ((index = 0; index < job_gpus; index++)); do positions+=,$index; done
  for index in "${!nodes[@]}"; do places+=("$index:${positions#,}"); done
  begin_job "$1" "${places[@]}"
  while [[ -n ${live_jobs[$1]} ]]; do next_event; done
}

# ran_out_of_memory ID: by its workers' word, or by Slurm's remark on a step that the job started.
ran_out_of_memory() { [[ -n $lacked_memory ]] || tells_of_memory_kill "$hold/jobs/$1"/*.log; }

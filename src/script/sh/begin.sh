# shellcheck shell=bash
# What every batch script does first and last. Hooks: `on_no_scratch`, `on_leave` if there are buckets, and
# `on_workers_gone` in a pool.

fail() { exit 1; }

# forget_secrets PATTERN: those of the jobs with such a number. One that has not begun will need them after a requeue.
forget_secrets() {
  local file restarts=''
  for file in "$hold"/jobs/$1/secrets; do
    if [[ -e $file && ! -e ${file%/*}/ranks ]]; then
      [[ -n $restarts ]] || read -r restarts < <(timeout 3 squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --Format=RestartCnt)
      ((${restarts:=0} <= ${SLURM_RESTART_COUNT:-0})) || continue
    fi
    rm -f "$file"
  done
}

# Like `cat` for a script, but with no process, since the nodes wait for several of these.
copy_text() {
  local text
  IFS= read -r -N 1000000 text
  printf %s "$text"
}

begin() {
  # A job that was given up before it started must not hold nodes.
  [[ ! -e $hold/released ]] || exit 0
  make_scratch || "$on_no_scratch"
  at_exit end
  TOW_CGROUP=
  [[ ! -r /proc/self/cgroup || $(</proc/self/cgroup) != */step_* ]] || TOW_CGROUP=1
  export TOW_CGROUP TOW_HOLD=$hold TOW_WORKDIR TOW_PRIVATE_HOME TOW_SLURM_JOB=$self
  export TOW_ALL_NODES=$SLURM_JOB_NODELIST TOW_ALL_COUNT=$SLURM_JOB_NUM_NODES
  export TOW_SLURM_ID=$SLURM_JOB_ID TOW_REAL_HOME=$HOME TOW_SCRATCH=$run
  export TOW_NODE_GPUS=$gpus_per_node TOW_NODE_GRES=$gres:$gpus_per_node
  choose_who_signals
  # Each node's shell finds its own.
  export -n HOSTNAME
  drop_missing_certificates
  keep_job_variables
  lift_limits
  fit_steps_to_job
  # With a site's default PMI, each node's step would be an MPI world of its own.
  step_options=(--mpi=none "${step_options[@]}" --quiet --export=ALL --ntasks-per-node=1 --chdir=/)
}

end() {
  local IFS=$' \t\n'
  # First, in case KILL cuts the rest short. The hooks still need those of job 0.
  forget_secrets '[1-9]*'
  leave_nodes
  "${on_workers_gone:-:}"
  forget_secrets 0
  wind_down
  "${on_leave:-:}"
  [[ -z ${announcing:-} ]] || wait "$announcing"
  rm -rf --one-file-system "$run"
}

# The workers must be gone before their containers are. A runner ends its own, unless it hangs.
leave_nodes() {
  leave_workers
  [[ -n ${runner:-} ]] || return 0
  if [[ -e $hold/jobs/0/hooks ]]; then find_patience; else patience=3; fi
  echo stop >&3 && timeout "$patience" tail --pid="$runner" --sleep-interval=0.02 --follow /dev/null
}

# A tool that is pointed at a file which only the login node has would trust nothing.
drop_missing_certificates() {
  local name
  for name in $(compgen -e); do
    case $name in
      TOW_*) ;;
      *CERT* | *CA_BUNDLE* | *CAINFO* | *CAFILE* | *CA_FILE* | *SSL_ROOTS*) [[ ${!name} != /* || ${!name} == *:* || -e ${!name} ]] || unset "$name" ;;
    esac
  done
}

# A step replaces these with its own, and a task gets the job's back.
keep_job_variables() {
  local name names=(SLURM_JOB_NAME SLURM_TASKS_PER_NODE SLURM_MPI_TYPE SLURM_DISTRIBUTION)
  # One task a node may be Towline's own request, and Lightning would take it for the whole layout.
  [[ ${SLURM_NTASKS_PER_NODE:-} == 1 ]] || names+=(SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE)
  # A job that the task submits must not inherit a request that the user never made.
  [[ -n ${chose_memory:-} ]] || names+=(SLURM_MEM_PER_{NODE,CPU,GPU})
  for name in "${names[@]}"; do [[ -z ${!name:-} ]] || set_aside "$name" "${!name}"; done
}

# The profile's soft limits are for the task, which gets them back from TOW_LIMITS.
lift_limits() {
  local flag soft hard
  export TOW_LIMITS=
  while read -r flag soft && read -r _ hard; do
    [[ $flag != n ]] || hard=$((hard < 4096 ? hard : soft > 4096 ? soft : 4096))
    [[ $soft == "$hard" ]] || { ulimit -S "-$flag" "$hard" && TOW_LIMITS+=" $flag=$soft"; }
  done < <(for flag in d f n t u v; do printf '%s ' "$flag" && ulimit -S "-$flag" && printf '%s ' "$flag" && ulimit -H "-$flag"; done)
}

# Steps inherit the job's options, and some of those fit only a step of the whole job.
fit_steps_to_job() {
  local total=${SLURM_GPUS:-} kind='' each
  if [[ -n $total ]]; then
    [[ $total != *:* ]] || kind=${total%:*}:
    each=$((${total##*:} / SLURM_JOB_NUM_NODES))
    step_options=(--gres="gpu:$kind$((each ? each : 1))" "${step_options[@]}")
  fi
  unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK
  # One thread a core would pin each step, which a batch script's own programs are not.
  [[ -z ${SLURM_THREADS_PER_CORE:-} ]] || step_options=(--cpu-bind=none "${step_options[@]}")
}

# shellcheck shell=bash
# A job that has not begun will need its secrets after a requeue.
# shellcheck disable=SC2317
forget_secrets() {
  local file restarts=''
  for file in "$hold"/jobs/*/secrets; do
    if [[ -e $file && ! -e ${file%/*}/ranks ]]; then
      [[ -n $restarts ]] || read -r restarts < <(timeout 3 squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --Format=RestartCnt)
      ((${restarts:=0} <= ${SLURM_RESTART_COUNT:-0})) || continue
    fi
    rm -f "$file"
  done
}

begin() {
  # A job that was given up before it started must not hold nodes.
  [[ ! -e $hold/released ]] || exit 0
  run=$(mktemp -d "$tmp/towline-$SLURM_JOB_ID.XXXXXX") || no_scratch
  trap 'trap "" TERM; forget_secrets; wind_down; rm -rf --one-file-system "$run"' EXIT
  trap 'exit 143' TERM
  TOW_CGROUP=
  [[ ! -r /proc/self/cgroup || $(</proc/self/cgroup) != */step_* ]] || TOW_CGROUP=1
  export TOW_CGROUP TOW_HOLD=$hold TOW_WORKDIR TOW_PRIVATE_HOME TOW_SLURM_JOB=$self
  export TOW_ALL_NODES=$SLURM_JOB_NODELIST TOW_ALL_COUNT=$SLURM_JOB_NUM_NODES
  fit_steps_to_job
  step_options+=(--quiet --unbuffered --export=ALL --ntasks-per-node=1 --chdir=/)
  write_scripts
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

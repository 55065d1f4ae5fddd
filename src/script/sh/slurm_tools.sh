# shellcheck shell=bash
# Stands before srun, sbatch and salloc on a task's PATH, and keeps what Towline asked of Slurm from
# passing for the user's own request. As `own-gpus` it is the task prolog of a job that shares its
# allocation's GPUs with others. Its variables start with tow_, since a task's may be lower-case.

run_real() {
  local tow_place tow_places
  IFS=: read -ra tow_places <<<"$PATH"
  for tow_place in "${tow_places[@]}"; do
    [[ -e $tow_place/own-gpus || $tow_place/${0##*/} -ef $0 || ! -f $tow_place/${0##*/} || ! -x $tow_place/${0##*/} ]] || exec "$tow_place/${0##*/}" "$@"
  done
  echo "${0##*/}: command not found" >&2
  exit 127
}

new_job() {
  # The new job's srun would refuse two kinds of request for memory.
  unset SLURM_MEM_PER_{NODE,CPU,GPU}
  unset SLURM_CPUS_PER_TASK SLURM_OVERLAP SLURM_JOB_GPUS NODE_RANK MASTER_ADDR MASTER_PORT
  [[ -z ${TOW_SHARE:-} ]] || unset SLURM_TASK_PROLOG TOW_SHARE
  [[ -z ${TOW_PYTHON_IS_LOCAL:-} || ${VIRTUAL_ENV:-} != "$TOW_PYTHON" || ! -e $TOW_PYTHON/pyvenv.cfg ]] ||
    echo "tow: what pip installs in a managed job stays on its nodes; for the jobs that it submits, make an environment in the workdir" >&2
  run_real "$@"
}

# takes_value OPTION: whether the next word belongs to this option of srun.
takes_value() {
  case $1 in
    --*=* | --overlap | --exact | --exclusive | --whole | --label | --unbuffered | --pty | --quiet | --verbose) return 1 ;;
    --overcommit | --oversubscribe | --kill-on-bad-exit | --no-* | --multi-prog | --preserve-env | --immediate) return 1 ;;
    --disable-status | --quit-on-interrupt | --x11 | --bcast | --container-writable | --container-re* | --container-mount-home) return 1 ;;
    --* | -[AbBcCdDeGiJLmMnNopqrStTwWx]) ;;
    *) return 1 ;;
  esac
}

new_step() {
  local tow_options=() tow_option tow_counted=${SLURM_NTASKS:-} tow_no_prolog=''
  while [[ ${1:-} == -?* && $1 != -- ]]; do
    if takes_value "$1" && (($# > 1)); then tow_option=("$1" "$2"); else tow_option=("$1"); fi
    shift "${#tow_option[@]}"
    case ${tow_option[*]} in
      # The CPUs of a whole node are too many for each of several tasks.
      -n* | --ntasks* | --tasks-per-node*) tow_counted=1 && { [[ -n ${SLURM_NTASKS:-} ]] || unset SLURM_CPUS_PER_TASK; } ;;
      --container* | --export* | --task-prolog*) tow_no_prolog=1 ;;
      # Slurm would choose among all the allocation's GPUs, so the prolog does it.
      --gpus-per-task* | --gres[=\ ]gpu* | --gpus* | -G* | --gpu-bind*)
        if [[ -n ${TOW_SHARE:-} ]]; then
          [[ ${tow_option[0]} != --gpus-per-task* ]] || export TOW_GPUS_PER_TASK=${tow_option[-1]##*[=:]}
          continue
        fi
        ;;
    esac
    tow_options+=("${tow_option[@]}")
  done
  # That is the default, but Lightning refuses a step that does not state it.
  [[ -n $tow_counted ]] || tow_options=(--ntasks-per-node=1 "${tow_options[@]}")
  [[ ${SLURM_NNODES:-1} == 1 ]] || unset NODE_RANK
  [[ -n ${TOW_SHARE:-} ]] || run_real "${tow_options[@]}" "$@"

  # The prolog would not run, or not find its way. So a shell before the command does the same.
  if [[ -n $tow_no_prolog ]] && (($#)); then
    unset SLURM_TASK_PROLOG
    [[ $1 != -- ]] || shift
    set -- /bin/sh -c "$(declare -f tow_take_gpus)
      tow_take_gpus \"\$0\" \"\$1\" || { echo '$tow_too_few' >&2; exit 1; }; shift; exec \"\$@\"" "$TOW_SHARE" "${TOW_GPUS_PER_TASK:-}" "$@"
  fi
  run_real --gres="$TOW_NODE_GRES" ${TOW_OTHER_NODES:+--exclude="$TOW_OTHER_NODES"} "${tow_options[@]}" "$@"
}

tow_too_few='tow: srun asks for more GPUs than this job has'

# The step has all the node's GPUs. Slurm applies what a prolog prints.
print_own_gpus() {
  local name
  tow_take_gpus "$TOW_SHARE" "${TOW_GPUS_PER_TASK:-}" || { echo "print $tow_too_few" && exit 1; }
  for name in CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK SLURM_STEP_GPUS SLURM_GPUS_ON_NODE; do
    [[ -z ${!name+set} ]] || echo "export $name=${!name}"
  done
}

# A job that the task has submitted inherits its PATH.
if [[ ${SLURM_JOB_ID:-} != "${TOW_SLURM_ID:-}" ]]; then
  [[ $0 == */own-gpus ]] || run_real "$@"
  exit 0
fi
case ${0##*/} in
  own-gpus) print_own_gpus ;;
  srun) new_step "$@" ;;
  *) new_job "$@" ;;
esac

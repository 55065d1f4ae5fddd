# shellcheck shell=sh
# A part of worker.sh and of the wrapper of srun. It is plain sh, since it may run in any image.

# tow_take_gpus SHARE [EACH]: narrows the variables that list this node's GPUs to a job's own. SHARE has
# a word NODE:POSITIONS for each of the job's nodes, such as `n1:0,2`. With EACH, the local tasks of a step
# get that many each, and it fails if there are too few.
tow_take_gpus() {
  tow_left=" $1 " tow_own=, tow_count=0 tow_at=0
  case $tow_left in *" $SLURMD_NODENAME:"*) tow_left=${tow_left#*" $SLURMD_NODENAME:"} && tow_left=${tow_left%% *}, ;; *) tow_left= ;; esac
  while [ -n "$tow_left" ]; do
    if [ -z "${2:-}" ] || [ $((tow_at / $2)) = "$SLURM_LOCALID" ]; then tow_own=$tow_own${tow_left%%,*}, tow_count=$((tow_count + 1)); fi
    tow_left=${tow_left#*,} tow_at=$((tow_at + 1))
  done
  # Each variable lists the same GPUs in the same order, by numbers of its own.
  for tow_name in CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK SLURM_STEP_GPUS; do
    eval "tow_left=\${$tow_name:+\$$tow_name,}"
    [ -n "$tow_left" ] || continue
    tow_list='' tow_dense='' tow_at=0 tow_taken=0
    while [ -n "$tow_left" ]; do
      case $tow_own in *,$tow_at,*) tow_list=$tow_list,${tow_left%%,*} tow_dense=$tow_dense,$tow_taken tow_taken=$((tow_taken + 1)) ;; esac
      tow_left=${tow_left#*,} tow_at=$((tow_at + 1))
    done
    # On AMD's GPUs, these count among those that ROCR_VISIBLE_DEVICES leaves.
    case $tow_name in CUDA* | GPU*) [ ! -e /dev/kfd ] || [ -z "${ROCR_VISIBLE_DEVICES:-}" ] || tow_list=$tow_dense ;; esac
    export "$tow_name=${tow_list#,}"
  done
  export SLURM_GPUS_ON_NODE="$tow_count"
  [ "$tow_count" -ge "${2:-0}" ]
}

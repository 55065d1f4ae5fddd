# shellcheck shell=bash
# One container per node, held by a sleeping step. Jobs enter it by name.
start_up() {
  find_nodes
  local name=tow-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0} count=${#nodes[@]} line ready=0
  local everywhere=("${step_options[@]}" --overlap --nodes="$count" --ntasks="$count" --cpus-per-task=1)
  local mounts=$TOW_WORKDIR:/root/sky_workdir,$dir:$dir$container_mounts
  # Images keep their own tools in /root.
  [[ $HOME == /root ]] || mounts=$HOME:$HOME,$mounts
  local same=(--container-remap-root --no-container-mount-home --container-writable)
  if ((gpus_per_node == 0)); then
    export NVIDIA_VISIBLE_DEVICES=void
    same+=(--container-env=NVIDIA_VISIBLE_DEVICES)
  fi
  entry_options=(--container-name="$name:exec" "${same[@]}")
  export TOW_CONTAINER=1
  mkfifo "$run/sweep" "$run/containers" || exit

  # A named container outlives its job, and an ending job can start no step: so this one waits.
  # shellcheck disable=SC2016
  srun "${everywhere[@]}" --job-name=tow-sweeper sh -c 'trap : TERM; read -r _; trap "" TERM
    for name in "pyxis_$0" "pyxis_${SLURM_JOB_ID}_$0"; do enroot remove -f "$name" 2>/dev/null; done; true' \
    "$name" <>"$run/sweep" &
  sweeper=$!

  {
    srun "${everywhere[@]}" --job-name=tow-container --kill-on-bad-exit --container-image="$image" \
      --container-name="$name" --container-mounts="$mounts" "${same[@]}" \
      sh -c 'echo tow ready; while sleep 86400; do :; done; exit 1' </dev/null >"$run/containers"
    [[ ! -p $run/requests ]] || echo stop 1<>"$run/requests"
  } &
  while ((ready < count)) && read -r line; do
    [[ $line != 'tow ready' ]] || ready=$((ready + 1))
  done <"$run/containers"
  if ((ready < count)); then
    echo "the container $image did not start" >&2
    exit 1
  fi
}

wind_down() {
  [[ -n ${sweeper:-} ]] || return 0
  echo sweep 1<>"$run/sweep"
  wait "$sweeper"
}

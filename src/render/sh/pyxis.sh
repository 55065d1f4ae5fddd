# shellcheck shell=bash
# One container per node, held by a sleeping step. Jobs enter it by name.
# Its name holds the node's, because nodes may share the directory in which enroot keeps it.
start_up() {
  find_nodes
  local count=${#nodes[@]} node line ready=0
  container=tow-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
  local mounts=$TOW_WORKDIR:/root/sky_workdir,$dir:$dir$container_mounts
  # Images keep their own tools in /root.
  [[ $HOME == /root ]] || mounts=$HOME:$HOME,$mounts
  container_options=(--container-remap-root --no-container-mount-home --container-writable)
  if ((gpus_per_node == 0)); then
    export NVIDIA_VISIBLE_DEVICES=void
    container_options+=(--container-env=NVIDIA_VISIBLE_DEVICES)
  fi
  export TOW_CONTAINER=1
  mkfifo "$run/sweep" "$run/containers" || exit

  # A named container outlives its job, and an ending job can start no step: so this one waits.
  # shellcheck disable=SC2016
  srun "${step_options[@]}" --overlap --nodes="$count" --ntasks="$count" --cpus-per-task=1 --job-name=tow-sweeper \
    sh -c 'trap : TERM; read -r _; trap "" TERM
      for scope in "" "${SLURM_JOB_ID}_"; do enroot remove -f "pyxis_$scope$0-$SLURMD_NODENAME" 2>/dev/null; done; true' \
    "$container" <>"$run/sweep" &
  sweeper=$!

  exec 7<>"$run/containers"
  for node in "${nodes[@]}"; do
    {
      srun "${step_options[@]}" --overlap --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$cpus" \
        --job-name=tow-container --container-image="$image" --container-name="$container-$node" \
        --container-mounts="$mounts" "${container_options[@]}" \
        sh -c 'echo tow ready; while sleep 86400; do :; done' </dev/null >"$run/containers"
      echo 'tow gone' >&7
      [[ ! -p $run/requests ]] || echo stop 1<>"$run/requests"
    } &
  done
  while ((ready < count)) && read -r -u 7 line && [[ $line != 'tow gone' ]]; do
    [[ $line != 'tow ready' ]] || ready=$((ready + 1))
  done
  if ((ready < count)); then
    echo "the container $image did not start" >&2
    exit 1
  fi
}

# step_on NODE SRUN_ARGUMENT...
step_on() {
  exec srun "${step_options[@]}" --nodelist="$1" --container-name="$container-$1:exec" "${container_options[@]}" "${@:2}"
}

# shellcheck disable=SC2317
wind_down() {
  [[ -n ${sweeper:-} ]] || return 0
  echo sweep 1<>"$run/sweep"
  wait "$sweeper"
}

# shellcheck shell=bash
# One container on each node, for as long as the job lasts. The runtime's part gives `import_image`,
# `before_start`, `start_options`, `way_in`, and for each node `unpack` and `remove_container`.
start_up() {
  find_nodes
  local node count=${#nodes[@]} patience
  # Clusters that share a home may share job ids and node names too.
  read -r container _ < <(cksum <<<"$hold")
  container=tow-$SLURM_JOB_ID-$container-${SLURM_RESTART_COUNT:-0}
  choose_mounts
  # shellcheck source=/dev/null
  [[ -z $registry || -n ${SKYPILOT_DOCKER_PASSWORD:-} ]] || . "$hold/registry/secrets" 2>/dev/null || registry=
  fetch_image || give_up
  report "starting the container"
  mkfifo "$run/sweep" "$run/containers" || exit
  exec 7<>"$run/containers"
  find_patience
  before_start

  # A container outlives its job, and an ending job can start no step: so this one waits.
  srun "${step_options[@]}" --overlap --nodes="$count" --ntasks="$count" --cpus-per-task="$cpus" \
    --job-name=tow-steward --kill-on-bad-exit=0 \
    bash -c "$(declare -f steward furnish unpack add_driver_files remove_container outlast_signals await_sweep is_ending
      declare -p run image container mounts gpus_per_node self patience); steward" \
    <>"$run/sweep" >"$run/containers" &
  steward=$!
  { tail --pid="$steward" --sleep-interval=0.2 --follow /dev/null; echo 'tow gone' >&7; } &
  await_nodes unpacked

  for node in "${nodes[@]}"; do
    {
      way_in "$node"
      start_options "$node"
      start_keeper "$node"
      # The image names no capabilities of the driver, and so gets the usual ones.
      if (($? == 76)); then
        : >"$run/no-capabilities"
        NVIDIA_DRIVER_CAPABILITIES=$TOW_CAPABILITIES start_keeper "$node"
      fi
      # In one piece, or the nodes' words would be mixed.
      cat "$run/$node.log" >&2
      echo 'tow gone' >&7
      [[ ! -p $run/requests ]] || echo 'stop 1' 1<>"$run/requests"
    } &
  done
  await_nodes ready
  # Pyxis runs the hooks again for each step that enters the container.
  [[ ! -e $run/no-capabilities ]] || export NVIDIA_DRIVER_CAPABILITIES=$TOW_CAPABILITIES
  unset TOW_CAPABILITIES
  echo up 1<>"$run/sweep"
  after_start
  rm -rf --one-file-system "$hold/registry"
}

start_keeper() {
  srun "${step_options[@]}" --overlap --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$cpus" \
    --job-name=tow-container "${way[@]}" sh "$hold/keeper.sh" "$run/$1/door/alive" </dev/null >"$run/containers" 2>"$run/$1.log"
}

choose_mounts() {
  local name own=("$TOW_WORKDIR:/root/sky_workdir" "$dir:$dir")
  # Images keep their own tools in /root.
  if [[ $HOME != /root ]]; then
    own=("$HOME:$HOME" "${own[@]}")
    export TOW_CACHE=$HOME/.cache
  fi
  # A cache that the user's profile has moved comes along.
  for name in HF_HOME TORCH_HOME PIP_CACHE_DIR; do
    if [[ ${!name:-} =~ ^/[A-Za-z0-9_./+-]+$ && -d ${!name} && ${!name} != /root ]]; then
      own=("${!name}:${!name}" "${own[@]}")
    else
      unset "$name"
    fi
  done
  mounts=("${own[@]}" "${mounts[@]}")
  # These describe the host's software. srun itself may need the library path.
  unset PYTHONPATH PYTHONHOME VIRTUAL_ENV BASH_ENV ENV CC CXX CUDA_HOME "${!CONDA_@}"
  export TOW_CONTAINER=1 TOW_HOST_LIBRARIES=${LD_LIBRARY_PATH:-} TOW_HOST_CACHE=${XDG_CACHE_HOME:-}
}

# await_nodes WORD
await_nodes() {
  local line waiting=${#nodes[@]}
  while ((waiting)) && read -r -u 7 line && [[ $line != 'tow gone' ]]; do
    [[ $line != "tow $1" ]] || waiting=$((waiting - 1))
  done
  ((waiting == 0)) || give_up
}

give_up() {
  echo "the container did not start" >&2
  exit 1
}

# Runs on each node, outside its container. What is to last as long as the container reads the FIFO
# `alive`, which only this holds open.
# shellcheck disable=SC2317
steward() {
  local line box=$run/$SLURMD_NODENAME up=''
  outlast_signals
  if (umask 077 && mkdir -p "$box/door") && [[ -O $run ]] && { furnish "$box/door/tools"; unpack; } </dev/null >&2 &&
    mkfifo "$box/door/alive" && exec 5<>"$box/door/alive"; then
    echo tow unpacked
  else
    echo tow gone
  fi
  await_sweep
  trap '' TERM
  exec 5>&-
  # Without cgroups, Slurm misses what sessions left running, and their host is about to lose its /proc.
  [[ -n $TOW_CGROUP ]] || while IFS=/ read -r _ _ line _; do
    kill -KILL "$line" 2>/dev/null
  done < <(grep -lszxF "TOW_DOOR=$box/door" /proc/[0-9]*/environ)
  remove_container
  # An unpacking that was cut short may have gone on writing.
  [[ -n $up ]] || { sleep 1; remove_container; }
  rm -rf --one-file-system "$box"
  rmdir "$run" 2>/dev/null || true
}

# shellcheck disable=SC2317
wind_down() {
  drop_claim
  rm -rf --one-file-system "$hold/registry"
  [[ -n ${steward:-} ]] || return 0
  echo sweep 1<>"$run/sweep"
  wait "$steward"
}

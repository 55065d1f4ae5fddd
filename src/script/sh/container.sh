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
  note_host_variables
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
    bash -c "$(declare -f steward lend_tools copy_session_tools unpack add_driver_files remove_container outlast_signals await_sweep is_ending
      declare -p run hold noexec image container mounts gpus_per_node self patience); steward" \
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
      cat "$run/$node.log" >&2 2>/dev/null
      echo 'tow gone' >&7
      [[ ! -p $run/requests ]] || echo 'stop 1' 1<>"$run/requests"
    } &
  done
  await_nodes ready
  # Pyxis runs the hooks again for each step that enters the container.
  [[ ! -e $run/no-capabilities ]] || export NVIDIA_DRIVER_CAPABILITIES=$TOW_CAPABILITIES
  unset TOW_CAPABILITIES TOW_LOGINS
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
    list_logins
  else
    unset TOW_REAL_HOME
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
  export TOW_CONTAINER=1
}

# For the keeper: a line with each login's place, and one with its original.
list_logins() {
  local index logins originals
  find_logins
  export TOW_LOGINS=
  for index in "${!logins[@]}"; do TOW_LOGINS+=${logins[index]}$'\n'${originals[index]}$'\n'; done
}

# Lists in TOW_HOST the variables that may be wrong in the container, each with its value as
# TOW_HOST_NAME. TOW_NEEDS_NAME is a path that the container must have for it to stay, `:` for a list
# of paths, or empty if it must go.
note_host_variables() {
  local name path
  # These describe the host's software, whether or not the image has the same paths.
  unset PYTHON{PATH,HOME,USERBASE,STARTUP} VIRTUAL_ENV CC CXX FC F77 F90 {C,CXX,CPP,F,LD}FLAGS CPATH {C,CPLUS}_INCLUDE_PATH LIBRARY_PATH \
    LD_RUN_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH CUDA_{HOME,PATH,ROOT} JAVA_{HOME,TOOL_OPTIONS} {_,JDK_}JAVA_OPTIONS PERL5LIB OPAL_PREFIX LOADEDMODULES _LMFILES_ \
    "${!CONDA_@}" "${!_CE_@}" "${!MAMBA_@}" "${!PYENV_@}" "${!MODULE@}" "${!LMOD_@}" "${!__LMOD@}" "${!_ModuleTable@}" \
    "${!TOW_FUNCTION_@}" "${!TOW_KEPT_LC_@}" TOW_KEPT_{BASH_ENV,ENV,LANG,LANGUAGE,CDPATH}
  export TOW_HOST=
  for name in $(compgen -e); do
    path=${!name#FILE:} && path=${path#file://} && path=${path#unix://}
    case $name in
      # srun and the runtime need these themselves.
      PATH | LD_LIBRARY_PATH | LD_PRELOAD | XDG_CACHE_HOME | XDG_CONFIG_HOME) path= ;;
      TOW_KEPT_*) [[ $path == /* ]] || continue ;;
      TOW_* | HOME | PWD | SHELL | _) continue ;;
      *) [[ $path == /* ]] || continue ;;
    esac
    if [[ $path == *:* ]]; then
      path=:
    elif [[ -n $path ]]; then
      # A directory that is yet to be made needs its parent.
      until [[ -z $path || -e $path ]]; do path=${path%/*}; done
      [[ -n $path ]] || continue
    fi
    export "TOW_HOST_$name=${!name}" "TOW_NEEDS_$name=$path" TOW_HOST="$TOW_HOST $name"
  done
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

# shellcheck disable=SC2317
lend_tools() {
  [[ -z $noexec ]] || { mkdir -p "$hold/tools-$SLURMD_NODENAME" && ln -sfn "$hold/tools-$SLURMD_NODENAME" "$box/door/tools"; }
  copy_session_tools "$box/door/tools"
}

# Runs on each node, outside its container. What is to last as long as the container reads the FIFO
# `alive`, which only this holds open.
# shellcheck disable=SC2317
steward() {
  local line box=$run/$SLURMD_NODENAME up=''
  outlast_signals
  if (umask 077 && mkdir -p "$box/door") && [[ -O $run ]] && { lend_tools; unpack; } </dev/null >&2 &&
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

# shellcheck shell=bash
# One container on each node, for as long as the job lasts. A *steward* step prepares it and removes it.
# The runtime's part gives `import_image`, `before_start`, `group_nodes`, `worker_command` and `after_start`,
# and for each node `unpack` and `remove_container`.
#
# Hooks: `on_progress WORDS` and `on_no_container`. Stewards report on descriptor 7.
start_up() {
  local patience
  write_scripts
  find_nodes
  # Clusters that share a home may share job ids and node names too.
  read -r container _ < <(cksum <<<"$hold")
  container=tow-$SLURM_JOB_ID-$container-${SLURM_RESTART_COUNT:-0}
  prepare_files
  choose_mounts
  note_host_variables
  # shellcheck source=/dev/null
  [[ -z $registry || -n ${SKYPILOT_DOCKER_PASSWORD:-} ]] || . "$hold/registry/secrets" 2>/dev/null || registry=
  fetch_image || give_up
  "$on_progress" "starting the container"
  exec 7<> <(:) 8<> <(:)
  find_patience
  before_start
  until start_stewards; do await_controller || give_up; done
}

# A container outlives its job, and an ending job can start no step: so this one waits. It reads descriptor 8.
start_stewards() {
  {
    trap '' TERM
    srun "${step_options[@]}" --overlap --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --cpus-per-task="$cpus" \
      --job-name=tow-steward --kill-on-bad-exit=0 --wait=0 \
      bash -c "$(declare -f steward share_scratch refuse_scratch lend_tools copy_session_tools unpack add_driver_files remove_container await_sweep read_request is_ending list_node_mounts
        declare -p nodes run hold noexec image container mounts session_tools gpus_per_node self patience); steward" <&8 >&7
    echo 'tow gone' >&7
  } &
  steward=$!
  # Unpacking takes as long as the image is large, and the job's time limit ends the wait.
  await_stewards 86400
}

# The space is for `read_request`.
tell_stewards() { echo " $1" >&8; }

# await_stewards SECONDS: fails unless each has prepared its node.
await_stewards() {
  local line waiting=${#nodes[@]}
  while ((waiting)) && read -r -u 7 -t "$1" line && [[ $line != 'tow gone' ]]; do
    [[ $line != 'tow unpacked' ]] || waiting=$((waiting - 1))
  done
  ((waiting == 0))
}

start_nodes() {
  start_workers || give_up
  tell_stewards up
  after_start
  rm -rf --one-file-system "$hold/registry"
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

# list_node_mounts NODE: sets `node_mounts` to `mounts`, with that node's workdir if each has its own.
list_node_mounts() {
  local index at
  node_mounts=("${mounts[@]}")
  for index in "${!nodes[@]}"; do
    [[ -n ${TOW_NODE_DIRS:-} && $index != 0 && ${nodes[index]} == "$1" ]] || continue
    for at in "${!mounts[@]}"; do
      [[ ${mounts[at]} != *:/root/sky_workdir ]] || node_mounts[at]=$TOW_NODE_DIRS/$index/home/sky_workdir:/root/sky_workdir
    done
  done
}

# For prepare_container.sh: a line with each login's place, and one with its original.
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

give_up() {
  echo "the container did not start" >&2
  "$on_no_container"
}

# The container has $box/door below /.towline, out of the way of a task that empties its /tmp.
lend_tools() {
  [[ -z $noexec ]] || { mkdir -p "$hold/tools-$SLURMD_NODENAME" && ln -sfn "$hold/tools-$SLURMD_NODENAME" "$box/door/tools"; }
  copy_session_tools "$box/door/tools"
}

# Runs on each node, outside its container.
steward() {
  local box=$run/$SLURMD_NODENAME up='' term_at=''
  # shellcheck disable=SC2086
  trap '' $TOW_SIGNALS
  trap 'term_at=$SECONDS' TERM
  list_node_mounts "$SLURMD_NODENAME"
  mounts=("${node_mounts[@]}")
  if share_scratch "$run" && (umask 077 && mkdir -p "$box/door") && { lend_tools; unpack; } </dev/null >&2; then
    echo tow unpacked
  else
    echo tow gone
  fi
  await_sweep
  trap '' TERM
  remove_container
  # An unpacking that was cut short may have gone on writing.
  [[ -n $up ]] || { sleep 1; remove_container; }
  rm -rf --one-file-system "$box"
  rmdir "$run" 2>/dev/null || true
}

# Returns when the batch script says `sweep`, or the job is ending and `patience` has run out. Sets `up`
# if the batch script has said so, and prepares the node again at `renew`.
await_sweep() {
  local line
  while :; do
    line=
    read_request line || return 0
    [[ $line != sweep ]] || return 0
    [[ $line != up ]] || up=1
    [[ $line != renew ]] || { { remove_container; unpack; } </dev/null >&2 && echo tow unpacked; }
    [[ -n $term_at && $SECONDS -ge $((term_at + patience)) ]] || continue
    term_at=
    ! is_ending || return 0
  done
}

# An srun whose slurmstepd has died waits for ever, so the stewards get ten minutes. Slurm then ends their step with the job.
wind_down() {
  local tries=$((10 * ${TOW_RUNNER_MINUTE:-60} * 20))
  drop_claim
  rm -rf --one-file-system "$hold/registry"
  [[ -n ${steward:-} ]] || return 0
  tell_stewards sweep
  while kill -0 "$steward" 2>/dev/null; do
    ((tries--)) || { echo 'tow: the step that removes the containers has not ended, and is left to Slurm' >&2 && return; }
    sleep 0.05
  done
}

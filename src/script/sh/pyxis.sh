# shellcheck shell=bash
# Pyxis: the workers' step is the one that unpacks and holds the containers.
image_kind=sqsh on_no_restart=renew_containers

can_import() { command -v enroot >/dev/null; }

import_image() {
  log_in "$run/registry"
  enroot import --output "$1" "docker://$image"
}

# log_in DIRECTORY: has enroot find the task's password there, beside the user's own settings.
log_in() {
  [[ -n $registry ]] || return 0
  local word words=() own=${ENROOT_CONFIG_PATH:-${XDG_CONFIG_HOME:-$HOME/.config}/enroot}
  for word in "$SKYPILOT_DOCKER_USERNAME" "$SKYPILOT_DOCKER_PASSWORD"; do
    # enroot runs a password that starts with $ as shell text, and curl splits one at a space.
    if [[ $word == *[[:space:]]* || $word == [\"\#]* || (${#words[@]} == 1 && $word == \$*) ]]; then
      word=${word//\\/\\\\} && word=${word//\"/\\\"} && word=\"${word//$'\n'/\\n}\"
    fi
    words+=("$word")
  done
  (
    umask 077 && mkdir -p "$1" && cd "$1" || exit
    ln -s "$own"/{hooks,mounts,environ}.d .
    # The second line is for a registry whose tokens come from another host, as Docker Hub's do.
    printf '%s login %s password %s\n' "machine ${registry%:*}" "${words[@]}" default "${words[@]}" >.credentials
  )
  own_enroot_config=$own
  export ENROOT_CONFIG_PATH=$1
}

before_start() {
  [[ $image == /* ]] || log_in "$hold/registry"
  ((gpus_per_node == 0 || ${#nodes[@]} == 1)) || bring_infiniband
  if ((gpus_per_node == 0)) || ! command -v nvidia-container-cli >/dev/null; then
    export NVIDIA_VISIBLE_DEVICES=void
    return
  fi
  # An image that was not made for CUDA gets the driver too. A variable of ours would beat the
  # image's own, so where the image cannot be read, the worker looks from inside.
  export NVIDIA_VISIBLE_DEVICES=${NVIDIA_VISIBLE_DEVICES:-all}
  [[ -z ${NVIDIA_DRIVER_CAPABILITIES:-} ]] && ! is_preset NVIDIA_DRIVER_CAPABILITIES || return 0
  if unsquashfs -cat "$image" etc/environment &>/dev/null; then
    export NVIDIA_DRIVER_CAPABILITIES=${usual_capabilities:-compute,utility}
  else
    export TOW_CAPABILITIES=${usual_capabilities:-compute,utility}
  fi
}

# enroot's hook shows the adapters only to a container that asks as it starts. On a node with none
# of Mellanox's, that hook would fail the start, or hide those of another maker.
bring_infiniband() {
  [[ -z ${MELLANOX_VISIBLE_DEVICES+set} ]] && ! is_preset MELLANOX_VISIBLE_DEVICES || return 0
  if { [[ -e /dev/infiniband/rdma_cm ]] && compgen -G '/sys/bus/pci/drivers/mlx?_core/*/infiniband_verbs' >/dev/null; } ||
    ! grep -qs /sys/class/infiniband_verbs/abi_version {,/usr/local}/etc/enroot/hooks.d/*.sh; then
    export MELLANOX_VISIBLE_DEVICES=all
  fi
}

# is_preset VARIABLE: whether the image, the site or the user's own enroot settings give it a value.
is_preset() {
  local own=${ENROOT_CONFIG_PATH:-${XDG_CONFIG_HOME:-$HOME/.config}/enroot}
  { cat {,/usr/local}/etc/enroot/environ.d/*.env "$own"/environ.d/*.env; unsquashfs -cat "$image" etc/environment; } 2>/dev/null |
    grep -q "^ *$1="
}

after_start() { [[ -z ${own_enroot_config:-} ]] || ENROOT_CONFIG_PATH=$own_enroot_config; }

# All tasks of a step have one name for their containers. So nodes that may share the directory in which
# enroot keeps those each need a step, with a name of its own. So do nodes that have their own workdirs.
group_nodes() {
  [[ -n ${enroot_is_local+known} ]] || enroot_is_local=$(cat "$run/${nodes[0]}/enroot-data" 2>/dev/null)
  local own=("$enroot_is_local/.$container"-*)
  if [[ -n $enroot_is_local && ${#own[@]} == 1 && -z ${TOW_NODE_DIRS:-} ]]; then all_in_one_group; else groups=("${nodes[@]}"); fi
}

# worker_command NODES: sets `command`, which goes between srun's options and bash's.
worker_command() {
  local IFS=, name=$container-$1
  [[ $1 != *,* ]] || name=$container-all
  list_node_mounts "$1"
  # shellcheck disable=SC2016
  command=(--container-image="$image" --container-name="$name" --container-mounts="${node_mounts[*]},$run:/.towline"
    --container-remap-root --no-container-mount-home --container-writable --no-container-entrypoint
    "--container-env=NVIDIA_VISIBLE_DEVICES,CUDA_VISIBLE_DEVICES"
    sh -c 'exec "$(command -v bash || echo "/.towline/$SLURMD_NODENAME/door/tools/bash")" -p "$@"' -)
}

# Pyxis looks for a container from outside a job's private /tmp. So it may neither find one again, nor be able to make it.
renew_containers() {
  tell_stewards renew
  await_stewards 600
}

# Pyxis unpacks. What an earlier run of this job could not remove goes first. Each node leaves a file in
# enroot's directory, by which the head sees whether they share it.
unpack() {
  ((${SLURM_RESTART_COUNT:-0} == 0)) || remove_container
  enroot_data=$(enroot info 2>/dev/null | sed -n 's/^ *ENROOT_DATA_PATH=//p')
  case $(mkdir -p "$enroot_data" && stat -f -c %T "$enroot_data") in
    ext* | xfs | tmpfs | btrfs | zfs | overlay*) : >"$enroot_data/.$container-$SLURMD_NODENAME" && echo "$enroot_data" >"$box/enroot-data" ;;
  esac 2>/dev/null
  true
}

remove_container() {
  local name
  for name in $(enroot list 2>/dev/null); do
    case ${name/_"$SLURM_JOB_ID"_/_} in
      pyxis_"${container%-*}"-*-"$SLURMD_NODENAME" | pyxis_"${container%-*}"-*-all) enroot remove -f "$name" ;;
    esac
  done
  rm -f "${enroot_data:-$box}/.$container-$SLURMD_NODENAME"
}

# shellcheck shell=bash
# Sets `nodes`, their IPv4 `addresses`, and the `cpus` and `cores` held on each.
find_nodes() {
  local node word name address
  local -A configured=()
  nodes=("$SLURM_JOB_NODELIST")
  [[ ${nodes[0]} != *[,[]* ]] || mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  # A lone node has no peers to be reached by, so its own address for itself will do.
  if [[ ${nodes[*]} == "${HOSTNAME%%.*}" ]] && read -r address _ < <(getent ahostsv4 "$HOSTNAME"); then
    configured[${nodes[0]}]=$address
  else
    while read -r -d ' ' word; do
      case $word in
        *NodeName=*) name=${word##*NodeName=} ;;
        NodeAddr=*) configured[$name]=${word#*=} ;;
      esac
    done < <(scontrol --oneliner show node "$SLURM_JOB_NODELIST")
  fi
  addresses=()
  for node in "${nodes[@]}"; do
    address=${configured[$node]:-$node}
    [[ $address != *[!0-9.]* ]] || read -r address _ < <(getent ahostsv4 "$address")
    addresses+=("${address:-$node}")
  done
  # A node may know itself as 127.0.1.1, which is of no use to the others. Its neighbour knows better.
  if [[ ${addresses[0]} == 127.* && ${addresses[1]:-127.} != 127.* ]]; then
    read -r address _ < <(srun "${step_options[@]}" --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[1]}" \
      getent ahostsv4 "${configured[${nodes[0]}]:-${nodes[0]}}" </dev/null)
    addresses[0]=${address:-${nodes[0]}}
  fi

  cpus=${SLURM_CPUS_PER_TASK:-}
  if [[ -z $cpus ]]; then
    for word in ${SLURM_JOB_CPUS_PER_NODE//,/ }; do
      word=${word%%(*}
      [[ -n $cpus && $cpus -le $word ]] || cpus=$word
    done
  fi
  # Slurm rounds a step up to whole cores.
  cores=$(((cpus + ${cpus_per_core:=1} - 1) / cpus_per_core))
  unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
}

all_in_one_group() {
  local IFS=,
  groups=("${nodes[*]}")
}

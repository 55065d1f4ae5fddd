# shellcheck shell=bash
# A part of worker.sh and of plain.sh: asks the maker's tool about this Slurm job's GPUs on this node.

# Sets `readings` to `USE MEMORY TOTAL` for each, in percent and MiB, with `-` for what is not known. Sets `gpu_fault`
# if the driver reports a broken one, or does not answer.
read_gpus() {
  local position ids id answer count=0 in_order=()
  local -A cards=()
  readings=() gpu_fault=
  ((TOW_NODE_GPUS)) || return 0
  if command -v nvidia-smi >/dev/null; then
    read_nvidia
  elif id=$(PATH=$PATH:/opt/rocm/bin command -v amd-smi); then
    ask_tool "$id" metric --usage --mem-usage --csv && read_amd 1 gpu gfx_activity used_vram total_vram
  elif id=$(PATH=$PATH:/opt/rocm/bin command -v rocm-smi); then
    ask_tool "$id" --showuse --showmeminfo vram --csv &&
      read_amd 1048576 device 'GPU use (%)' 'VRAM Total Used Memory (B)' 'VRAM Total Memory (B)'
  fi
  # Where Slurm hides the others' GPUs, the tool numbers the job's from 0. Elsewhere it lists all of the node's.
  IFS=, read -ra ids <<<"${SLURM_STEP_GPUS:-${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-}}}"
  for ((position = 0; position < TOW_NODE_GPUS; position++)); do
    id=${ids[position]:-none}
    if ((count == TOW_NODE_GPUS)); then readings+=("${in_order[position]}"); else readings+=("${cards[$id]:-- - -}"); fi
  done
}

# shellcheck disable=SC2034 # A plain script has no use for `gpu_fault`.
read_nvidia() {
  local index uuid use used total
  # Its exit codes for a loss of power, of interrupts, and of the card, and for one that needs a reset.
  ask_tool nvidia-smi --query-gpu=index,uuid,utilization.gpu,memory.used,memory.total --format=csv,noheader,nounits
  case $?:$answer in
    8:* | 10:* | 15:* | 16:* | 124:* | *'GPU is lost'* | *'requires reset'* | *'determine the device handle'*) gpu_fault=1 ;;
    # It reports a damaged infoROM with 14, and reads such a card all the same.
    0:* | 14:*)
      while IFS=, read -r index uuid use used total; do
        add_card 1 "$index" "${use# }" "${used# }" "${total# }" && cards[${uuid# }]=${in_order[-1]}
      done <<<"$answer"
      ;;
  esac
}

# read_amd PER_MIB TITLE...: AMD's columns differ between versions, so those of `add_card` are found by their titles.
read_amd() {
  local line fields at title quoted='"[^"]*"' values
  local -A columns=()
  while IFS= read -r line; do
    # A list has commas of its own.
    while [[ $line =~ $quoted ]]; do line=${line/"${BASH_REMATCH[0]}"/-}; done
    IFS=, read -ra fields <<<"${line%$'\r'}"
    if [[ ${fields[0]} == "$2" ]]; then
      for at in "${!fields[@]}"; do columns[${fields[at]:--}]=$at; done
    elif ((${#columns[@]})); then
      values=()
      for title in "${@:2}"; do values+=("${fields[${columns[$title]:-9999}]#card}"); done
      add_card "$1" "${values[@]}"
    fi
  done <<<"$answer"
}

# add_card PER_MIB INDEX USE MEMORY TOTAL: fails for a line that is no card's.
add_card() {
  local number='^(0|[1-9][0-9]{0,15})(\.[0-9]*)?$' reading=- value
  [[ $2 =~ $number ]] || return
  [[ ! $3 =~ $number ]] || ((BASH_REMATCH[1] > 100)) || reading=${BASH_REMATCH[1]}
  for value in "$4" "$5"; do
    if [[ $value =~ $number ]]; then reading+=" $((BASH_REMATCH[1] / $1))"; else reading+=' -'; fi
  done
  cards[$2]=$reading in_order[count++]=$reading
}

# ask_tool COMMAND...: sets `answer`, and returns its status. A broken driver holds its tool where no signal reaches it,
# so that is left behind with 124, and no other is started while it stays.
ask_tool() {
  answer=
  ! kill -0 "${stuck_tool:-}" 2>/dev/null || return 124
  exec 5< <(set_mark 0; "$@" 2>&1 </dev/null 3>&-; printf '\nstatus %s' $?)
  stuck_tool=$!
  read -r -d '' -t $((${TOW_RUNNER_MINUTE:-60} / 3 + 5)) -u 5 answer
  exec 5<&-
  [[ $answer =~ status\ ([0-9]+)$ ]] || return 124
  stuck_tool=
  return "${BASH_REMATCH[1]}"
}

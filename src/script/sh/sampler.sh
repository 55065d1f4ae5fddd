# shellcheck shell=bash
# A part of worker.sh and of plain.sh: what this Slurm job uses on this node, as lines of the file that script/protocol/usage.rs describes.
# It runs beside the worker, since storage or a GPU's driver may hold it up. For each reading of GPUs, it tells the
# worker's inbox `sampled SECONDS USE...`.

MOST_LINES=240 RECENT_LINES=60 IDLE_BELOW=5

sample_node() {
  local record=$TOW_HOLD/usage-${TOW_ATTEMPT:-0}-$node lines=() held=0 ticks=0 peak=0 gpu_totals=() last_ticks=''
  local period=$((${TOW_RUNNER_MINUTE:-60} / 6)) began=$SECONDS last_at=$SECONDS pause=2 owed step stat born
  local -A sightings=()
  # shellcheck disable=SC2086
  trap '' $TOW_SIGNALS TERM
  exec 4<> <(:)
  find_memory_cgroup </proc/self/cgroup
  read_stat $$ && born=${stat[19]}
  ((period > 1)) || period=1 pause=1
  while read -r -t "$pause" -u 4 _ || kill -0 $$; do
    ((${#lines[@]})) || take_up_record
    # A suspension is no time in which anything was seen.
    step=$((SECONDS - last_at < pause + 30 ? SECONDS - last_at : pause)) last_at=$SECONDS
    take_sample
    # A tick is 10 ms. So the sampler and its tool take 0.5% of a core at most, beside a second to begin with.
    read_ticks "$BASHPID"
    owed=$(((REPLY - 100) * 2 - (SECONDS - began))) pause=$((pause * 2 < period ? pause * 2 : period))
    pause=$((owed > pause ? owed : pause))
  done
}

# After a requeue, the totals go on. It is found by a listing, since a host remembers a name that it has missed.
take_up_record() {
  local file line
  for file in "$TOW_HOLD"/usage-*; do
    [[ $file != "$record" ]] || while read -r line; do [[ ! $line =~ ^[0-9]+\ [^\ ]+(\ [-0-9,]+)+\ \.$ ]] || lines+=("$line"); done <"$file"
  done
  ((${#lines[@]})) || return 0
  # shellcheck disable=SC2086
  set -- ${lines[-1]% .}
  held=$3 ticks=$4 peak=$6
  for line in "${@:7}"; do gpu_totals+=("${line#*,*,*,}"); done
}

take_sample() {
  local own_processes pid total=0 before=0 memory=0 readings position line use used size most known sum idle uses=()
  find_own_processes
  for pid in "${own_processes[@]}"; do
    # The batch script may have imported an image before this worker began.
    ! read_ticks "$pid" || total=$((total + REPLY)) before=$((before + (stat[19] < born ? REPLY : 0)))
  done
  read_memory
  : "${last_ticks:=$before}"
  # The sum falls when a process ends whose parent is not the job's.
  ticks=$((ticks + (total > last_ticks ? total - last_ticks : 0))) last_ticks=$total
  held=$((held + step)) peak=$((memory > peak ? memory : peak))
  printf -v line '%(%s)T %s' -1 "$SLURMD_NODENAME $held $ticks $memory $peak"
  read_gpus
  for position in "${!readings[@]}"; do
    # shellcheck disable=SC2086
    set -- ${readings[position]} ${gpu_totals[position]//,/ }
    use=$1 used=$2 size=$3 most=${4:-0} known=${5:-0} sum=${6:-0} idle=${7:-0}
    [[ $used == - ]] || most=$((used > most ? used : most))
    [[ $use == - ]] || known=$((known + step)) sum=$((sum + use * step)) idle=$((idle + (use < IDLE_BELOW ? step : 0)))
    gpu_totals[position]=$most,$known,$sum,$idle
    line+=" $use,$used,$size,${gpu_totals[position]}" uses+=("$use")
  done
  ((${#uses[@]} == 0)) || echo "sampled $step ${uses[*]}" >&3
  lines+=("$line .")
  if ((${#lines[@]} <= MOST_LINES)); then echo "$line ." >>"$record"; else thin_record; fi
}

# Since the totals are running ones, old lines can go with no loss but of detail.
thin_record() {
  local at old=$((${#lines[@]} - RECENT_LINES)) kept=() due=0
  for ((at = 0; at < old; at++)); do
    # shellcheck disable=SC2086
    set -- ${lines[at]}
    (($3 < due)) || kept+=("${lines[at]}") due=$(($3 + held / 100 + 1))
  done
  lines=("${kept[@]}" "${lines[@]:old}")
  printf '%s\n' "${lines[@]}" >"$TOW_HOLD/.usage-$node" && mv -f "$TOW_HOLD/.usage-$node" "$record"
}

# read_ticks PID: sets REPLY to the CPU time of it and of the children that it has waited for.
read_ticks() {
  read_stat "$1" && REPLY=$((stat[11] + stat[12] + stat[13] + stat[14]))
}

# Sets `own_processes` to those of this Slurm job on this node, in any of its steps. `sightings` remembers each of the
# user's processes as `own`, or as a dot for each look at it. A new one may not have its variables at the first.
find_own_processes() {
  local path pid seen=()
  own_processes=()
  for path in /proc/[0-9]*; do
    [[ -O $path ]] || continue
    pid=${path#/proc/}
    case ${sightings[$pid]} in
      own | ..) ;;
      *) if is_own "$pid"; then sightings[$pid]=own; else sightings[$pid]+=.; fi ;;
    esac
    seen[pid]=1
    [[ ${sightings[$pid]} != own ]] || own_processes+=("$pid")
  done
  for pid in "${!sightings[@]}"; do [[ -n ${seen[pid]} ]] || unset "sightings[$pid]"; done
}

# A process that sets its title overwrites its variables, so its mark or its parent may tell instead.
is_own() {
  local text
  read_stat "$1" || return
  [[ ${sightings[${stat[1]}]} != own ]] || return 0
  read_whole "/proc/$1/limits"
  [[ $text == *"Max file locks            $marker"??????????' '* ]] ||
    has_variables "$1" "SLURM_JOB_ID=$SLURM_JOB_ID" "SLURMD_NODENAME=$SLURMD_NODENAME" ${SLURM_CONF:+"SLURM_CONF=$SLURM_CONF"}
}

# has_variables PID NAME=PATTERN...: each NAME starts with S.
has_variables() {
  local entry wanted missing=$(($# - 1))
  while ((missing)) && IFS= read -r -d '' entry; do
    [[ $entry == S* ]] || continue
    # shellcheck disable=SC2053
    for wanted in "${@:2}"; do [[ $entry != $wanted ]] || missing=$((missing - 1)); done
  done <"/proc/$1/environ"
  ((missing == 0))
}

# shellcheck shell=bash
# The runner's queue. Jobs that name GPUs start strictly in order, each on GPUs of its own. Other jobs
# share the nodes and start at once. All wait for a setup in progress.
#
# Only the head of each line is ever looked at, so the work does not grow with the queue.

# `arrivals` is the line of jobs that have not been read yet, and `gpu_line` that of jobs that wait for
# GPUs. By job, `needs` has what was read, and `held` its places. `in_use` has each NODE.POSITION that is taken.
declare -A seen=() waiting=() arrivals=() gpu_line=() needs=() held=() in_use=()
first_arrival=0 first_in_line=0 free_gpus=() setting_up=

accept() {
  [[ -z ${seen[$1]} ]] || return 0
  seen[$1]=1 waiting[$1]=1 arrivals[$((first_arrival + ${#arrivals[@]}))]=$1
  journal job "$1" PENDING
  [[ ! -e $hold/jobs/$1/cancelled ]] || cancel "$1"
}

# Takes the jobs that were written while the allocation was queued. It is tried until it works.
accept_written() {
  local path id paths=("$hold"/jobs/[0-9]*) in_order=()
  [[ -d ${paths[0]} ]] || can_list "$hold/jobs" 2>/dev/null || return 0
  has_listed=1
  for path in "${paths[@]}"; do
    [[ ! ${path##*/} =~ ^[1-9][0-9]{0,9}$ ]] || in_order[${path##*/}]=1
  done
  for id in "${!in_order[@]}"; do accept "$id"; done
}

cancel() {
  if [[ -n ${waiting[$1]} ]]; then
    close_job "$1" CANCELLED
  elif [[ -n ${live_jobs[$1]} ]]; then
    cancel_job "$1"
  else
    # It may have left daemons.
    tell_workers kill "$1"
  fi
}

close_job() {
  unset {waiting,needs}"[$1]"
  [[ ! -e $hold/jobs/$1/secrets ]] || rm -f "$hold/jobs/$1/secrets"
  journal job "$1" "$2"
}

schedule() {
  local id places
  while [[ -z $setting_up$ending && $workers_are == up ]]; do
    id=${gpu_line[$first_in_line]}
    # shellcheck disable=SC2086
    if [[ -n $id ]] && { [[ -z ${waiting[$id]} ]] || find_places ${needs[$id]}; }; then
      read_waiting "$id" || return 0
      unset "gpu_line[$((first_in_line++))]"
    else
      id=${arrivals[$first_arrival]}
      [[ -n $id ]] && read_waiting "$id" || return 0
      unset "arrivals[$((first_arrival++))]"
      if [[ -n ${waiting[$id]} ]] && ((job_gpus)); then
        needs[$id]="$job_nodes $job_gpus" gpu_line[$((first_in_line + ${#gpu_line[@]}))]=$id
        continue
      fi
      find_places "$job_nodes" 0
    fi
    [[ -z ${waiting[$id]} ]] || start_job "$id"
  done
}

# Loads the job, and closes it if it cannot run. It fails if the job cannot be read just now: that
# one keeps its turn, and is tried again at the next tick.
read_waiting() {
  [[ -n ${waiting[$1]} ]] || return 0
  ! is_superseded || return
  load_job "$1" 2>/dev/null
  case $? in
    0)
      if [[ -e $hold/jobs/$1/cancelled ]]; then
        close_job "$1" CANCELLED
      elif ((${SLURM_RESTART_COUNT:-0})) && has_begun "$1"; then
        # The runner before this one began it at the last moment.
        close_job "$1" FAILED_DRIVER
      fi
      ;;
    1) close_job "$1" FAILED_DRIVER ;;
    *) [[ -d $hold/jobs ]] && is_absent "$hold/jobs/$1/needs" && close_job "$1" FAILED_DRIVER ;;
  esac
}

has_begun() { [[ -s $hold/jobs/$1/ranks || -e $hold/jobs/$1/began ]]; }

# A node that Slurm has given up may go on running, while a later runner takes the same jobs on other nodes.
is_superseded() {
  local file
  for file in "$hold"/restart-[1-9]*; do [[ ! -e $file ]] || ((${file##*-} <= ${SLURM_RESTART_COUNT:-0})) || return 0; done
  false
}

# find_places NODES GPUS: sets `places` to the first free GPUs on the first nodes that have enough.
find_places() {
  local index position count positions
  places=()
  for index in "${!nodes[@]}"; do
    ((${#places[@]} < $1)) || break
    ((${free_gpus[index]:=$gpus_per_node} >= $2)) || continue
    positions=
    for ((position = 0, count = 0; count < $2; position++)); do
      [[ -n ${in_use[$index.$position]} ]] || positions+=,$position count=$((count + 1))
    done
    places+=("$index:${positions#,}")
  done
  ((${#places[@]} == $1))
}

start_job() {
  unset {waiting,needs}"[$1]"
  restore_files
  [[ -n ${TOW_CONTAINER:-} ]] || for_each_home copy_logins
  held[$1]=${places[*]}
  reserve "$1" 1
  [[ $job_setup == - ]] || setting_up=$1
  # Where Slurm hands out no devices, there are none to choose among.
  [[ -n $gres ]] || places=("${places[@]/:*/:}")
  begin_job "$1" "${places[@]}"
}

# reserve ID [1]: takes the GPUs of a job's places, or gives them back.
reserve() {
  local place position positions
  for place in ${held[$1]}; do
    positions=${place#*:}
    for position in ${positions//,/ }; do
      in_use[${place%:*}.$position]=${2:-}
      free_gpus[${place%:*}]=$((free_gpus[${place%:*}] + (${2:-0} ? -1 : 1)))
    done
  done
}

# shellcheck shell=bash
# A job's `utilization_policy`: it is ended once one of its GPUs has stayed below `least_use` for a `window` of seconds
# of its `run`. Hook: `on_sample NODE USE...` gets each reading of a node's GPUs.

# By job: `LEAST_USE WINDOW`. By ID.NODE.POSITION: the seconds for which that GPU has been below.
declare -A policies=() below_for=()

# gpus_sampled NODE SECONDS USE...
gpus_sampled() {
  local id
  "${on_sample:-:}" "$1" "${@:3}"
  for id in "${!policies[@]}"; do
    [[ ${jobs[$id.announced]} != run || ${jobs[$id.running]} == 0 || -n ${jobs[$id.stopping]} ]] || judge_gpus "$id" "$@"
  done
}

# judge_gpus ID NODE SECONDS USE...
judge_gpus() {
  local id=$1 uses=("${@:4}") place='' position positions key least=${policies[$1]% *} window=${policies[$1]#* }
  for place in ${jobs[$id.places]} ''; do [[ $place != "$2":* ]] || break; done
  [[ -n $place ]] || return 0
  positions=${place#*:}
  # A job that names no GPUs sees them all.
  [[ -n $positions ]] || positions=${!uses[*]}
  for position in ${positions//,/ }; do
    key=$id.$2.$position
    if [[ ${uses[position]:--} == - ]]; then
      [[ -n ${jobs[$id.is_unread]} ]] || remark "$id" "a GPU on ${nodes[$2]} cannot be read, so utilization_policy does not count it as idle"
      jobs[$id.is_unread]=1 below_for[$key]=
    elif ((uses[position] >= least)); then
      below_for[$key]=
    elif [[ -z ${below_for[$key]} ]]; then
      below_for[$key]=0
    else
      below_for[$key]=$((${below_for[$key]} + $3))
      ((${below_for[$key]} * 60 >= window * ${TOW_RUNNER_MINUTE:-60})) || continue
      remark "$id" "GPU $position on ${nodes[$2]} has been below $least% for $((window / 60)) minutes, so utilization_policy ends this job"
      blame_job "$id" idle_gpus
      stop_job "$id" 30
      return
    fi
  done
}

forget_policy() {
  local key
  [[ -n ${policies[$1]} ]] || return 0
  unset "policies[$1]" "jobs[$1.is_unread]"
  for key in "${!below_for[@]}"; do [[ $key != "$1".* ]] || unset "below_for[$key]"; done
}

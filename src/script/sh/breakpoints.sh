# shellcheck shell=bash
# A part of worker.sh: tells the head which threads wait in pdb, by the files of script/breakpoint.py.

# By thread, the line `JOB RANK PLACE` that was last reported.
declare -A breakpoints=()

# Runs beside the worker, and tells its inbox what has changed: `breakpoint THREAD [JOB RANK PLACE]`.
look_for_breakpoints() {
  local door=$session_dir file thread line
  local -A found=()
  ((${#enter[@]} == 0)) || door=$TOW_SCRATCH/$SLURMD_NODENAME/door
  for file in "$door"/breakpoints/[1-9]*.at; do
    thread=${file##*/} && thread=${thread%.at}
    [[ $thread != *[!0-9]* ]] && kill -0 "$thread" && read -r -n 1000 line <"$file" && found[$thread]=$line
  done
  for thread in "${!found[@]}" "${!breakpoints[@]}"; do
    [[ ${found[$thread]} == "${breakpoints[$thread]}" ]] || echo "breakpoint $thread ${found[$thread]}" >&3
  done
}

# report_breakpoint THREAD LINE: an empty LINE means that it has gone on.
report_breakpoint() {
  [[ $2 != "${breakpoints[$1]}" ]] || return 0
  if [[ -n $2 ]]; then breakpoints[$1]=$2; else unset "breakpoints[$1]"; fi
  echo "breakpoint $node $1 $2"
}

# shellcheck shell=bash
# A part of worker.sh: which threads wait in pdb on this node, by the files of script/breakpoint.py.
# It runs beside the worker, and tells its inbox of each change: `breakpoint THREAD [JOB RANK PLACE]`.

watch_breakpoints() {
  local door file thread line found=() told=()
  find_door
  outlast_signals
  exec 4<> <(:)
  while read -r -t 1 -u 4 _ || kill -0 $$; do
    found=()
    for file in "$door"/breakpoints/[1-9]*.at; do
      thread=${file##*/} && thread=${thread%.at}
      [[ $thread != *[!0-9]* ]] && kill -0 "$thread" && read -r -n 1000 line <"$file" && found[thread]=$line
    done
    for thread in "${!found[@]}" "${!told[@]}"; do
      [[ ${found[thread]} != "${told[thread]}" ]] || continue
      echo "breakpoint $thread ${found[thread]}" >&3
      if [[ -n ${found[thread]} ]]; then told[thread]=${found[thread]}; else unset 'told[thread]'; fi
    done
  done
}

# shellcheck shell=bash
# Removes files that Towline sent, below the current directory and, with `node_workdirs`, each node's own.
#
# stdin has a stamp and a path for each, children first. stdout gets `delete PATH` or `keep PATH` for each
# file that is there. All of these end in a NUL. `look` prints the stamps of the paths on its stdin.
# With $dry_run set, nothing is removed.

prune() {
  local stamp path stamps=() paths=()
  while IFS= read -rd '' stamp && IFS= read -rd '' path; do
    stamps+=("$stamp") paths+=("$path")
    # A few at a time, so that each goes right after it was looked at.
    ((${#paths[@]} < 100)) || { prune_everywhere && stamps=() paths=(); } || return
  done
  ((${#paths[@]} == 0)) || prune_everywhere
}

prune_everywhere() {
  local node
  prune_here || return
  for node in node[s]/*/hom[e]; do
    [[ ! -d $node ]] || (cd "${node%/home}" && prune_here) || return
  done
}

prune_here() {
  local record index path files=() directories=() is_complete=''
  local -A found=()
  while IFS= read -rd '' record; do
    if [[ $record == end ]]; then is_complete=1; else found[${record#*|}]=${record%%|*}; fi
  done < <(printf '%s\0' "${paths[@]}" | look && printf 'end\0')
  [[ -n $is_complete ]] || return
  for index in "${!paths[@]}"; do
    path=${paths[index]}
    if [[ -z ${found[$path]:-} ]]; then
      continue
    elif [[ ${stamps[index]} == d* ]]; then
      [[ ${found[$path]} != d* ]] || is_behind_link "$path" || directories+=("$path")
    elif [[ ${found[$path]} == "${stamps[index]}" ]] && ! is_behind_link "$path"; then
      files+=("$path")
    else
      printf 'keep %s\0' "$path"
    fi
  done
  if ((${#files[@]})); then
    [[ -n $dry_run ]] || rm -f -- "${files[@]}" || return
    printf 'delete %s\0' "${files[@]}"
  fi
  [[ -n $dry_run ]] || ((${#directories[@]} == 0)) || rmdir --ignore-fail-on-non-empty -- "${directories[@]}"
}

# What a link leads to is not this allocation's alone.
is_behind_link() {
  local above=$1
  while [[ $above == */* ]]; do
    above=${above%/*}
    [[ ! -L $above ]] || return 0
  done
  return 1
}

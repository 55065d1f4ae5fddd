# shellcheck shell=bash
# list_states LAUNCH_DIRECTORY...: for each, the section `launch` with any complaint. Then `listed`
# with the names in its `states`, or `absent`, or neither if it cannot be read.
list_states() {
  local dir names
  shopt -s nullglob
  for dir; do
    section launch
    names=("$dir"/states/*)
    if ((${#names[@]})) || can_list "$dir/states" 2>&1; then
      section listed
      printf '%s\n' "${names[@]##*/}"
    elif is_absent "$dir/states"; then
      section absent
    fi
  done
}

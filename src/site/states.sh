# shellcheck shell=bash
# list_states LAUNCH_DIRECTORY...: for each, the section `launch` with any complaint. Then `listed`
# with the names in its `states`, or `absent`, or neither if it cannot be read.
list_states() {
  local dir names more
  shopt -s nullglob
  for dir; do
    section launch
    names=("$dir"/states/*)
    # Members after the first thousand have their states in the directories below `more`.
    more=
    if { ((${#names[@]})) || can_list "$dir/states" 2>&1; } &&
      { [[ " ${names[*]##*/} " != *' more '* ]] || more=$(ls -f -- "$dir/states/more/"{,*/} 2>&1) || ! echo "${more:0:200}"; }; then
      section listed
      printf '%s\n' "${names[@]##*/}" "$more"
    elif is_absent "$dir/states"; then
      section absent
    fi
  done
}

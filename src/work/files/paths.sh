# shellcheck shell=bash
# check_path copy|link PATH: prints it if the user cannot put that there. A link needs the place itself to be free.
check_path() {
  local at=$2
  if [[ $1 == link ]]; then
    [[ -L $2 || ! -e $2 || (-d $2 && -z $(find "$2" -mindepth 1 -print -quit 2>&1)) ]] || { echo "$2" && return; }
    at=$(dirname "$at")
  fi
  until [[ -e $at ]]; do at=$(dirname "$at"); done
  [[ -w $at ]] || echo "$2"
}

# shellcheck shell=bash
# show_launch DIRECTORY: the sections `launch` with that path, `record`, `submissions`, and then
# `whole` if all could be read.
show_launch() {
  [[ -e $1/launch.json ]] || ! is_absent "$1/launch.json" || return 0
  section launch
  printf %s "$1"
  section record
  cat "$1/launch.json" && section submissions && list_submissions "$1" && section whole
}

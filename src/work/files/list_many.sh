# shellcheck shell=bash
# list_many PATTERN FORMAT PATH...: lists paths below this directory, with no process for each.
#
# First come three fields for each path: `d` for a directory or `f` for a plain file, and then that directory's path, or
# the file's directory's, as it was entered and with its links resolved. They are empty for any other path, which is not
# listed. Then comes each file in FORMAT, after the path that it was found in.
list_many() {
  local pattern=$1 format=$2 parent=$PWD path kind directory top tops=()
  for path in "${@:3}"; do
    kind=d directory=$parent/$path top=./$path/.
    [[ ! -f $parent/$path || -L $parent/$path ]] || kind=f directory=${directory%/*} top=./$path
    if cd -P "$directory" 2>/dev/null; then
      printf '%s\0' "$kind" "$directory" "$PWD"
      tops+=("$top")
    else
      printf '\0\0\0'
    fi
  done
  cd "$parent" && ((${#tops[@]})) || return
  find "${tops[@]}" -print0 2>/dev/null | xargs -0r stat --cached=never &>/dev/null
  find "${tops[@]}" -ignore_readdir_race -name "$pattern" \( -type f -o -type l -o -type d \) -printf "%H\\0$format"
}

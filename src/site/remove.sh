# shellcheck shell=bash
# remove_tree PATH: deletes it, unless something is mounted there. A bind mount can be of the same
# file system, so rm's own check is not enough.
remove_tree() {
  local real mounts point
  ! is_absent "$1" || return 0
  real=$(cd -P -- "${1%/*}" && pwd)/${1##*/} || return
  # At once: read by lines, the list loses one when somebody else's mount goes.
  mapfile -t mounts </proc/self/mountinfo || return
  for point in "${mounts[@]}"; do
    point=${point#* * * * } point=${point%% *}
    printf -v point %b "${point//\\/\\0}"
    [[ $point/ != "$real"/* ]] || { echo "something is mounted at $point; unmount it first" >&2 && return 1; }
  done
  rm -rf --one-file-system -- "$1" 2>/dev/null && return
  # Only directories are opened up: a file may be a hard link to one that stays.
  find "$1" -xdev -type d ! -perm -u+rwx -exec chmod u+rwx {} \; 2>/dev/null
  rm -rf --one-file-system -- "$1"
}

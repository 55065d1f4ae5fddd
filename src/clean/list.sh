# shellcheck shell=bash
# Each list prints lines of: KiB, seconds since the last use, the name.

# list_runs DIRECTORY KNOWN...: the runs that were released, by their own mark or as the daemon knows.
list_runs() {
  local name last now
  cd "$1" 2>/dev/null || return 0
  printf -v now '%(%s)T' -1
  for name in *-????????; do
    last=$(printf '%s\n' "$name"/hold-* | sort -V | tail -n 1)
    [[ $(cat "$last/released" 2>/dev/null) == down || " ${*:2} " == *" $name "* ]] || continue
    echo "$(du -sk "$name" 2>/dev/null | cut -f1) $((now - $(stat -c %Y "$name" "$last/events" 2>/dev/null | sort -n | tail -n 1))) $name"
  done
}

# An import that has shown no life for an hour is dead.
list_images() {
  local size time name now
  cd "$1" 2>/dev/null || return 0
  printf -v now '%(%s)T' -1
  find . -maxdepth 1 -type f -user "$UID" -name '*.tow-????????????.*' \
    \( -name '*.sqsh' -o -name '*.sif' -o -mmin +60 \) -printf '%k %T@ %f\n' |
    while read -r size time name; do echo "$size $((now - ${time%.*})) $name"; done
}

list_launches() {
  local name now
  cd "$1" 2>/dev/null || return 0
  printf -v now '%(%s)T' -1
  for name in [0-9]*-????????; do
    [[ ! -d $name/states ]] || echo "$(du -sk "$name" 2>/dev/null | cut -f1) $((now - $(stat -c %Y "$name/states"))) $name"
  done
}

# delete PATH: with it go the snapshots that only it used, and the links to it.
delete() {
  local root=${1%/*/*} snapshot snapshots=()
  [[ ! -f $1/snapshots ]] || mapfile -t snapshots <"$1/snapshots"
  remove "$1" || return
  for snapshot in "${snapshots[@]}"; do
    [[ $snapshot =~ ^[0-9a-f]+$ ]] || continue
    find "$root/jobs" -maxdepth 2 -name snapshots -exec cat {} + | grep -qxF "$snapshot" || remove "$root/snapshots/$snapshot" || return
  done
  find ~/.towline/at -maxdepth 1 -xtype l -delete 2>/dev/null || true
}

remove() { rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1"; rm -rf "$1"; }; }

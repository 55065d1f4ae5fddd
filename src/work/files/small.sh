# shellcheck shell=bash
# Reads one file from each of thousands of directories, with a handful of processes. small.rs reads the answers.

# notice PATH: opening a directory has NFS forget the names that it has missed there.
notice() {
  [[ ! -e $1 && $1 == */?* ]] || return 0
  notice "${1%/*}"
  true <"${1%/*}/"
} 2>/dev/null

# look_at [DIRECTORY PATH]...: section `kinds` has a line for each PATH, with its mode in hex and its size, or with
# stat's complaint. Section `resolved` has every argument without its links, ended by a NUL.
look_at() {
  local paths=() pairs=()
  while (($#)); do
    notice "$2"
    paths+=("$2")
    # realpath may never finish with a link that leads through itself.
    if [[ -f $2 ]]; then pairs+=("$1" "$2"); else pairs+=(/ /); fi
    shift 2
  done
  section kinds
  printf '%s\0' "${paths[@]}" | LC_ALL=C xargs -0 stat -L --printf '%f %s\n' -- 2>&1
  section resolved
  printf '%s\0' "${pairs[@]}" | xargs -0 realpath -mz --
}

# pack PATH...: prints a compressed archive of those that can be read. tar follows no link and opens no FIFO.
pack() {
  set -o pipefail
  printf '%s\0' "$@" | {
    tar -cP --format=gnu --null --no-unquote --no-recursion --hard-dereference --ignore-failed-read -T - || [[ $? == 1 ]]
  } | gzip -1
}

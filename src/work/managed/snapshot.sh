# shellcheck shell=bash
# A snapshot has two records of itself. `manifest` has each name, size and time, which a job checks
# before it starts. `seal` is a hash of every name, mode and change time, which a later launch checks
# before it reuses the snapshot. The arguments after the first are further paths that belong to it.

seal_of() (
  set -o pipefail
  cd "$1" || exit
  fresh=--cached=never
  stat $fresh . &>/dev/null || fresh=
  find . "${@:2}" ! -path . ! -path ./seal -print0 | LC_ALL=C sort -z |
    LC_ALL=C xargs -0r stat $fresh --printf '%f %s %.9Y %.9Z %n\0' | sha1sum
)

# find_snapshot STEM [PATH...]: prints the name of one that starts with STEM and is as it was sealed.
find_snapshot() {
  local dir seal
  for dir in "$1"*; do
    [[ ${dir##*/} != *.* ]] || continue
    seal=$(seal_of "$dir" "${@:2}") && [[ $seal == "$(<"$dir/seal")" ]] && touch -c "$dir" && echo "${dir##*/}" && return
  done 2>/dev/null
}

# seal_snapshot DIRECTORY [PATH...]
seal_snapshot() {
  [[ ! -e $1/mounts ]] || find "$1/mounts" -type f -exec chmod a-w {} + || return
  (set -o pipefail && cd "$1" && find . ! -path ./manifest \( -type f -printf '%s %Ts %p\0' -o -printf '%y %l %p\0' \) | LC_ALL=C sort -z >manifest) &&
    seal_of "$@" >"$1/seal"
}

# is_complete DIRECTORY [cloned]: whether it has every path on stdin, each ended by a NUL, and every
# file of its commit. A seal records what is there, so it would hide a file that a purge took before it.
is_complete() (
  cd "$1" || exit
  complaints=$({
    LC_ALL=C xargs -0r stat --printf '' -- || echo 'stat failed'
    [[ -z ${2:-} ]] || git -C home/sky_workdir ls-files --deleted | sed 's/$/: No such file or directory/'
  } 2>&1)
  [[ -n $complaints ]] || exit 0
  if [[ $complaints == *'No such file or directory'* ]]; then section vanished; else echo "$complaints" >&2; fi
  exit 1
)

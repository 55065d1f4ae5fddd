# shellcheck shell=bash
# Each `list_` function prints a line for each candidate in the current directory:
#   KIB SECONDS_UNUSED STAMP FACT NAME
# The stamp changes when the thing is used. What FACT says depends on the list.

# list KIND DIRECTORY ARGUMENT...: a directory that is there and cannot be read is an error.
list() {
  ! is_absent "$2" || return 0
  can_list "$2" && (cd "$2" && shopt -s nullglob && "list_$1" "${@:3}")
}

# stamp PATH: a new hold, submission or state changes one of these times.
stamp() {
  local fresh=--cached=never
  stat $fresh . &>/dev/null || fresh=
  stat $fresh -c %.9Y "$1" "$1"/{states,slurm} 2>/dev/null | cksum | cut -d' ' -f1
}

# candidate NAME FACT PATH_OF_LAST_USE...
candidate() {
  local used now
  printf -v now '%(%s)T' -1
  used=$(stat -c %Y "${@:3}" 2>/dev/null | sort -n | tail -n 1)
  echo "$(du -skx "$1" 2>/dev/null | cut -f1) $((now - ${used:-now})) $(stamp "$1") $2 $1"
}

# list_allocations TAG...: those that were released, by their own mark or as the daemon knows. The
# fact is `unsubmitted` for what a cut launch or race has left.
list_allocations() {
  local name
  for name in *-????????; do
    newest_hold "$name" || continue
    if [[ -z $hold || (-e $hold/record.json.racing && $hold == */hold-1) ]]; then
      candidate "$name" unsubmitted "$name" "$name"/*
    elif [[ $(cat "$hold/released" 2>/dev/null) == down || " $* " == *" $name-${hold##*-} "* ]]; then
      candidate "$name" released "$name" "$hold/events"
    fi
  done
  true
}

list_launches() {
  local name members
  for name in [0-9]*-????????; do
    members=("$name"/slurm/*.members "$name"/[0-9]*)
    if ((${#members[@]})) || ! { is_absent "$name/slurm" || can_list "$name/slurm" 2>/dev/null; }; then
      candidate "$name" submitted "$name/states" "$name"/journals/*
    else
      candidate "$name" unsubmitted "$name"
    fi
  done
}

# snapshots_in_use ROOT: fails unless every launch could be asked.
snapshots_in_use() {
  ! is_absent "$1/jobs" || return 0
  find "$1/jobs/" -mindepth 2 -maxdepth 2 -name snapshots -exec cat {} +
}

list_snapshots() {
  local name used
  used=$(snapshots_in_use "${PWD%/*}") || return
  for name in [0-9a-f]*; do
    [[ $'\n'$used$'\n' == *$'\n'"$name"$'\n'* ]] || candidate "$name" - "$name"
  done
}

list_uploads() {
  local name
  for name in ????????; do candidate "$name" - "$name" "$name"/large/*; done
}

# An import that has shown no life for an hour is dead.
list_images() {
  local name
  find . -maxdepth 1 -type f -user "$UID" -name '*.tow-????????????.*' \
    \( -name '*.sqsh' -o -name '*.sif' -o -mmin +60 \) -printf '%f\n' |
    while IFS= read -r name; do candidate "$name" - "$name"; done
}

# delete PATH STAMP: the section `changed` if it has been used since it was listed. Otherwise the
# section `snapshots` has those that it used, and the links to it go with it.
delete() {
  ! is_absent "$1" || return 0
  [[ $(stamp "$1") == "$2" ]] || { section changed && return; }
  section snapshots
  [[ ! -f $1/snapshots ]] || cat "$1/snapshots"
  remove_tree "$1" || return
  find ~/.towline/at -maxdepth 1 -xtype l -delete 2>/dev/null || true
}

# delete_snapshot ROOT NAME: the section `changed` if a launch uses it.
delete_snapshot() {
  local used
  used=$(snapshots_in_use "$1") || return
  if grep -qxF "$2" <<<"$used"; then section changed; else remove_tree "$1/snapshots/$2"; fi
}

# shellcheck shell=bash
# newest_hold DIRECTORY: sets `hold` to the allocation's last one, or to nothing if it has none.
# Fails if that cannot be told.
newest_hold() {
  local path number=0
  hold=
  for path in "$1"/hold-*; do
    [[ ${path##*-} =~ ^[1-9][0-9]{0,8}$ ]] && ((${path##*-} > number)) && hold=$path number=${path##*-}
  done
  [[ -n $hold ]] || is_absent "$1" || can_list "$1"
}

# show_allocation DIRECTORY: after newest_hold, the sections `allocation` with the hold's path,
# `record`, `autostop`, `jobs`, `events`, and then `whole` if all could be read.
show_allocation() {
  local each
  section allocation
  printf %s "$hold"
  section record
  cat "$hold/record.json" && section autostop && read_optional "$hold/autostop" || return
  section jobs
  find "$1"/hold-* -maxdepth 3 -path '*/hold-*/jobs/[0-9]*/job.json' -exec cat {} + || return
  section events
  for each in "$1"/hold-*; do
    stat --cached=never "$each/events" &>/dev/null
    read_optional "$each/events" || return
  done
  section whole
}

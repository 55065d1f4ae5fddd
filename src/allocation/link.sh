# shellcheck shell=bash
# open_link HOLD: finds the runner's directory, and copies its journal to stderr from the start.
# The batch script is on this same host, so no cache stands between its writes and these reads.
open_link() {
  local kind value lines
  run=
  while :; do
    while read -r _ kind value; do
      [[ $kind != runner ]] || { run=$value && break 2; }
    done <"$1/events" || exit
    sleep 0.02
  done
  mapfile lines <"$run/events" || exit
  printf %s "${lines[@]}" $'caught up\n' >&2
  tail --sleep-interval=0.1 --lines=+$((${#lines[@]} + 1)) --follow "$run/events" >&2 &
  # shellcheck disable=SC2064
  trap "kill $! 2>/dev/null" EXIT
}

# tell REQUEST...: passes requests to the runner, without waiting for it.
tell() {
  [[ -p $run/requests ]] && printf '%s\n' "$@" 1<>"$run/requests"
}

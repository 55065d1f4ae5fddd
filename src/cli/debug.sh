# shellcheck shell=sh
# Runs in a session on the node of a thread that waits in script/breakpoint.py.

# open_line THREAD: pdb's output on descriptor 5, and its input on 6.
open_line() {
  set -- "$1" "$TOW_DOOR/breakpoints/$1"
  if ! kill -0 "$1" 2>/dev/null || [ ! -e "$2.at" ]; then
    echo "tow: process $1 no longer waits at a breakpoint" >&2
  elif [ ! -p "$2.out" ]; then
    echo "tow: another \`tow debug\` is attached to process $1; leave that one first" >&2
  else
    exec 5<"$2.out" 6>"$2.in"
    return
  fi
  false
}

attach() {
  open_line "$1" || return
  exec 7<&0
  cat <&7 >&6 2>/dev/null 5<&- &
  exec 6>&-
  cat <&5
  kill $! 2>/dev/null
  echo
}

resume() {
  tow_status=0
  for tow_thread; do
    (open_line "$tow_thread" && echo continue >&6) || tow_status=1
  done
  return $tow_status
}

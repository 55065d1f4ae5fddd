# shellcheck shell=sh
# Runs in a session on the node of a thread that waits in script/breakpoint.py.

is_waiting() { kill -0 "$1" 2>/dev/null && [ -e "$TOW_DOOR/breakpoints/$1.at" ]; }

# open_line THREAD: pdb's output on descriptor 5, and its input on 6.
open_line() {
  set -- "$1" "$TOW_DOOR/breakpoints/$1"
  if [ ! -p "$2.out" ]; then
    echo "tow: process $1 is busy: another \`tow debug\` is attached, or its last command still runs" >&2
    echo "hint: \`kill -INT $1\` on $SLURMD_NODENAME interrupts that command" >&2
    return 1
  fi
  exec 5<"$2.out" 6>"$2.in"
}

attach() {
  is_waiting "$1" || { echo "tow: process $1 no longer waits at a breakpoint" >&2 && return 1; }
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
    # A listing is up to a second old.
    ! is_waiting "$tow_thread" || (open_line "$tow_thread" && echo continue >&6) || tow_status=1
  done
  return $tow_status
}

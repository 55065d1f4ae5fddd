# shellcheck shell=bash
# Carries one stream after another between the daemon and a process or port on this host.
#
# stdin has requests, a line each. stdout has a stream's delimiter and then its bytes as they are, and
# stderr has reports. Each side sends only so far ahead of the other's receipts, so no request ever
# waits behind data, and the step stays alive while a reader stalls.
relay() {
  local session_dir=${1:-$(mktemp -d 2>/dev/null || mktemp -d -p /tmp)} silence=$2 kind size delimiter script woken status
  (umask 077 && mkdir -p "$session_dir") && [[ -O $session_dir ]] || exit
  trap 'rmdir "$session_dir" "${session_dir%/*}" "${session_dir%/*/*}" 2>/dev/null' EXIT
  [[ -n $1 ]] || trap 'rm -rf --one-file-system "$session_dir"' EXIT
  # Signals to a job are for its task.
  job_signals=(HUP INT QUIT ABRT USR1 USR2 ALRM XCPU VTALRM PROF IO PWR {34..64})
  [[ -z ${SLURM_STEP_ID:-} ]] || { trap '' "${job_signals[@]}"; trap end_with_job TERM; }
  while read -r -t "$silence" kind size delimiter; do
    [[ $kind == open ]] || continue
    LC_ALL=C IFS= read -r -N "$size" script || return
    # In the background, since a trap runs only between commands.
    (carry) <&0 &
    while woken=; wait $!; status=$?; [[ -n $woken ]]; do :; done
    ((status == 0)) || return
  done
}

# shellcheck disable=SC2317
end_with_job() {
  woken=1
  # The last member of an array has the array's id, for which all are listed.
  timeout 2 squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format='%A %T' 2>/dev/null | grep -qx "$SLURM_JOB_ID RUNNING" || exit
}

say() { echo "$delimiter $*" >&2; }

carry() {
  local box pump='' helpers=() count=0 one two alive=1 tries=0
  set -m
  # A job may have emptied /tmp since the last stream.
  [[ -d $session_dir ]] || (umask 077 && mkdir -p "$session_dir")
  [[ -O $session_dir ]] && box=$(mktemp -d "$session_dir/XXXXXX") && cd "$box" && mkfifo queue seen heard in out err status || exit
  exec 8<>seen 9<>heard
  printf %s "$delimiter"
  if eval "$script" 2>complaint </dev/null; then
    say opened
    { feed; cd / && rm -rf --one-file-system "$box"; } <queue >&5 5>&- 6<&- &
    exec 4>queue 5>&-
    pass_output <&6 4>&- &
    pump=$!
  else
    say refused "$(head -n 1 complaint)"
    exec 4>/dev/null
  fi
  exec 6<&-
  while read -r -t "$silence" kind one two || alive=; [[ -n $alive && $kind != close ]]; do
    case $kind in
      data) ((++count)) && head -c "$one" >"$count" && echo "file $count $one" >&4 ;;
      keys) echo "keys $one" >&4 ;;
      eof) echo eof >&4 ;;
      seen) echo "$one" >&8 ;;
      heard) echo >&9 ;;
      size) [[ ! -s tty ]] || stty -F "$(<./tty)" cols "$one" rows "$two" ;;
    esac
  done
  # As with sshd, a terminal is hung up, and anything else only loses its pipes.
  [[ ! -s tty || ! -s pid ]] || kill -KILL "$(<pid)"
  exec 4>&-
  # One that has ended may have left its number to another process.
  for one in $(jobs -pr); do
    [[ " $pump ${helpers[*]} " != *" $one "* ]] || kill -KILL -- "-$one"
  done 2>/dev/null
  [[ -n $pump ]] || rm -rf --one-file-system "$box"
  # No late byte may follow the next stream's delimiter.
  [[ -z $pump ]] || wait "$pump" 2>/dev/null
  while [[ -n $pump ]] && ((tries++ < 20)) && kill -0 -- "-$pump" 2>/dev/null; do sleep 0.005; done
  [[ -n $alive ]]
}

feed() {
  local kind value size frames=0 bytes=0
  trap '' PIPE
  while read -r kind value size; do
    case $kind in
      file) cat "$value"; rm "$value" ;;
      keys) printf %b "$value" ;;
      # The shell cannot close half of a socket.
      eof) [[ ! -S /dev/stdout ]] || perl -e 'shutdown STDOUT, 1'; exec >/dev/null ;;
    esac 2>/dev/null
    bytes=$((bytes + ${size:-0}))
    if ((++frames % 8 == 0 || bytes >= 262144)); then
      say fed "$frames"
      bytes=0
    fi
  done
}

pass_output() {
  local sent=0 seen=0 report pattern=$'([0-9]+)\\+([0-9]+) records in.*\n([0-9]+) byte'
  while :; do
    while ((sent - seen > 2097152)); do read -r -u 8 seen; done
    { report=$(LC_ALL=C dd bs=65536 count=32 2>&1 >&3); } 3>&1
    [[ $report =~ $pattern ]] || break
    sent=$((sent + BASH_REMATCH[3]))
    ((BASH_REMATCH[1] + BASH_REMATCH[2] == 32)) || break
  done
  say end "$sent"
}

# Each line is short enough for bash to write it whole.
pass_errors() {
  local text line lines=0
  while text=$(dd bs=65536 count=1 status=none | base64 --wrap=960) && [[ -n $text ]]; do
    for line in $text; do
      say err "$line"
      ((++lines < 512)) || read -r -u 9 _
    done
  done
  read -r text <&4
  say exit "${text:-unknown}"
}

# What follows opens a stream: its input on descriptor 5, and its output on 6.

open_port() {
  exec 5<>"/dev/tcp/$1/$2" && exec 6<&5
}

# open_accepted NAME: a connection that listen.pl has taken.
open_accepted() {
  [[ -p $session_dir/$1.in ]] && exec 5>"$session_dir/$1.in" 6<"$session_dir/$1.out"
}

open_process() {
  exec 4<status 5>in 6<out 7<err
  pass_errors <&7 2>&"$reports" 5>&- 6<&- &
  helpers+=($!)
  exec 7<&- 4<&-
}

# open_script SCRIPT: runs it here, outside any container.
open_script() {
  { (eval "$1") <in >out 2>err 4>&-; echo $? >&4; } 4>status &>/dev/null &
  open_process
}

# Has the node's session host run the files in $box.
open_session() {
  await_sessions && echo "$box" 1<>"$session_dir/sessions" && open_process
}

# open_plain_session [FUNCTION]: runs the files in $box itself, or has that function do so.
open_plain_session() {
  {
    set -m
    (trap - "${job_signals[@]}" && "${1:-start_here}") <in >out 2>err 4>&- 8>&- 9>&- {reports}>&- &
    echo $! >pid
    wait $!
    set -- $?
    : >pid
    echo "$1" >&4
  } 4>status &>/dev/null &
  open_process
}

start_here() {
  # A shell cannot undo what was ignored at its own start, as INT is in one that has dialled back.
  local with_signals=(env --default-signal)
  # shellcheck disable=SC2016
  "${with_signals[@]}" true 2>/dev/null || with_signals=(perl -e '$SIG{$_} = "DEFAULT" for qw(INT QUIT); exec @ARGV')
  command -v "${with_signals[0]}" >/dev/null || with_signals=()
  TOW_JOB=$box exec "${with_signals[@]}" sh "$box/start.sh"
}

await_sessions() {
  local until=$((SECONDS + 60))
  until [[ -s $session_dir/pid ]] && kill -0 "$(<"$session_dir/pid")" 2>/dev/null; do
    ((SECONDS < until)) || { echo "the step that serves sessions did not start; see slurm.log" >&2 && return 1; }
    sleep 0.01
  done
}

exec {reports}>&2

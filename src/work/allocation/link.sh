# shellcheck shell=bash
# become_link HOLD NAME LAST_RUN SRUN_OPTION...: on the login node, turns this shell into one on the
# head. LAST_RUN is the runner's directory as last known, for when HOLD cannot be read.
#
# Input and output each get a step. srun leaves Nagle's algorithm on, so a stream that carries
# both waits 40 ms for an acknowledgement at every turn. Even an end of file counts as a turn, so each step
# keeps its unused direction open.
become_link() {
  local code srun=(srun --overlap --nodes=1 --ntasks=1 --ntasks-per-node=1 --unbuffered --mpi=none --quiet --chdir=/ "${@:4}")
  code=$(declare -f meet pass_input run_shell)
  {
    # However the input's step ends, the other must follow, even if it still waits for the two to meet.
    "${srun[@]}" --job-name=tow-link-in bash -c "$code"'; pass_input "$@"' - "$1" "$2" "$3" || { kill $$; exit; }
    timeout 5 tail --pid=$$ --sleep-interval=0.2 --follow /dev/null || kill $$
  } <&0 &>/dev/null &
  exec "${srun[@]}" --job-name=tow-link bash -c "$code"'; run_shell "$@"' - "$1" "$2" "$3" <> <(:)
}

# Finds the runner's directory, and makes the FIFO that joins the two steps. The batch script is
# on this same host, so no cache stands between its writes and these reads.
meet() {
  local file kind pid value
  while :; do
    # After a requeue, the earlier runners' lines are still there.
    for file in "$1/events" ${3:+"$3/events"}; do
      while read -r _ kind pid value; do
        [[ $kind == runner && -p $value/requests && -O $value ]] && kill -0 "$pid" && export run=$value && break 3
      done <"$file"
    done 2>/dev/null
    [[ -e $1/events ]] || exit
    sleep 0.02
  done
  fifo=$run/link-$2
  [[ -p $fifo ]] || mkfifo "$fifo" 2>/dev/null || [[ -p $fifo ]] || exit
}

pass_input() {
  meet "$@"
  # Opening it for both does not wait for the other step, which may never come.
  exec 3>&1 4<>"$fifo" >&4
  echo $$
  exec cat
}

run_shell() {
  local input lines followers
  meet "$@"
  exec <"$fifo"
  rm "$fifo"
  read -r input
  mapfile lines <"$run/events" || exit
  printf %s "${lines[@]}" $'caught up\n' >&2
  tail --sleep-interval=0.1 --lines=+$((${#lines[@]} + 1)) --follow "$run/events" >&2 </dev/null &
  followers=($!)
  # While this node's disk is full, only the journal on shared storage grows.
  { tail --lines=+1 --follow=name --retry --pid=$$ "$1/events" | grep --line-buffered -E '^[0-9]+ (job|cause|ending) ' >&4; } 4>&2 &>/dev/null </dev/null &
  # A job may remove the FIFO's name.
  bash --noprofile --norc -s 7<>"$run/requests"
  kill "${followers[@]}" "$input" 2>/dev/null
}

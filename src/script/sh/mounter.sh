# shellcheck shell=bash
# The last part of mounter.sh, a node's holder of the buckets. stdin has the head's requests and stdout the answers;
# buckets.sh lists both. The part before it gives `prepare_node`, `leave_node` and the five functions that end in `_bucket`.

# attempt FUNCTION WORDS KEY URL OPTION...: on a failure, adds the words and what it printed to `failure`, as one line.
attempt() {
  local said=$scratch/said-$BASHPID
  # A full or emptied disk must not keep it from being done.
  { : >"$said"; } 2>/dev/null || said=/dev/null
  "$1" "${@:3}" >"$said" || failure+="$4 $2 on $SLURMD_NODENAME$(tail -n 3 "$said" | cut -c 1-600 | sed 's/^/: /' | tr -d '\n\r'). "
}

open_one() { [[ -n $failure ]] || attempt open_bucket 'cannot be mounted' "$@"; }
check_one() { attempt check_bucket 'is no longer mounted' "$@"; }
flush_one() { attempt flush_bucket 'did not get all that was written' "$@"; }
close_one() { close_bucket "$@" | sed 's/^/tow: /' >&2; }

tell_of_loss() {
  [[ -z $failure ]] || return 0
  each_bucket check_one
  [[ -z $failure ]] || echo "bucket_lost $failure"
}

flush() {
  local failure=''
  trap '' TERM
  each_bucket flush_one
  echo "flushed $1 $failure"
}

# The head no longer listens.
flush_last() { flush 0 | sed -n 's/^flushed 0 \(.\)/tow: \1/p' >&2; }

# In the background, so that it can be ended whole.
in_own_group() {
  set -m
  { set +m && "$@"; } </dev/null &
  set +m
}

hold_buckets() {
  local failure='' kind id term_at='' last_flush='' told_at=0 flushes scratch
  # shellcheck disable=SC2086
  trap '' $TOW_SIGNALS
  trap 'term_at=${term_at:-$SECONDS}' TERM
  prepare_node && scratch=$(mktemp -d "$TOW_BUCKETS/.said-XXXXXX") || exit
  # The nodes of a small cluster may be one host, which then mounts once.
  exec 9<"$TOW_BUCKETS"
  [[ -n $copies_buckets ]] || flock 9
  each_bucket open_one
  exec 9<&-
  if [[ -z $failure ]]; then echo mounted; else echo "bucket_lost $failure"; fi
  while [[ -z $last_flush ]] || kill -0 "$last_flush" 2>/dev/null; do
    kind=
    if [[ -n $last_flush ]]; then sleep 0.1; else read_request kind id || kind=quit; fi
    ((SECONDS == told_at)) || { told_at=$SECONDS && [[ -z $(jobs -pr) ]]; } || echo uploading
    tell_of_loss
    case $kind in
      seal) each_bucket seal_bucket ;;
      flush) in_own_group flush "$id" ;;
      quit) in_own_group flush_last && last_flush=$! ;;
    esac
    # Slurm's KILL would leave the mounts behind.
    [[ -n $term_at && $SECONDS -ge $((term_at + patience - patience / 4)) ]] || continue
    term_at=
    ! is_ending || { echo 'bucket_lost the buckets are unmounted, since Slurm is about to kill the job' && break; }
  done
  trap '' TERM
  flushes=$(jobs -p)
  disown -a
  for id in $flushes; do kill -KILL -- "-$id" 2>/dev/null; done
  each_bucket close_one
  rm -rf --one-file-system "$scratch" 2>/dev/null
  leave_node
  exit 0
}

hold_buckets

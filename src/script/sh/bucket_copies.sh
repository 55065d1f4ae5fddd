# shellcheck shell=bash
# A part of mounter.sh, in place of fuse.sh: buckets that the first node copies to $TOW_BUCKETS/KEY on shared storage, and
# writes back. KEY.sent has the time from which changes have yet to go back. Nothing is deleted in a bucket.

prepare_node() { (umask 077 && mkdir -p "$TOW_BUCKETS"); }

# What an earlier run has changed goes back first, or the copy would write over it.
open_bucket() {
  [[ ! -e $TOW_BUCKETS/$1.sent ]] || flush_bucket "$@" || return
  rm -f "$TOW_BUCKETS/$1.sent"
  mkdir -p "$TOW_BUCKETS/$1" && copy_directory "$2" "$TOW_BUCKETS/$1" 2>&1 || return
  # Some file systems count whole seconds.
  touch "$TOW_BUCKETS/$1.sent" && sleep 1
}

check_bucket() { :; }

flush_bucket() (
  [[ " $* " != *' --read-only '* ]] || exit 0
  copy=$TOW_BUCKETS/$1 && stage=$(mktemp -d "$copy.XXXXXX") || exit
  trap 'rm -rf --one-file-system "$stage"' EXIT
  set -o pipefail
  touch "$stage/began" && sleep 1 || exit
  # This host's cache may hide what another node has written.
  find "$copy" -print0 | xargs -0 stat --cached=never &>/dev/null
  find "$copy" -type f -cnewer "$copy.sent" -print0 | xargs -0r cp --symbolic-link --parents -t "$stage" &&
    { [[ ! -d $stage$copy ]] || upload_directory "$stage$copy" "$2"; } && mv "$stage/began" "$copy.sent" && exit
  echo "the files are kept in $copy"
  exit 1
) 2>&1

close_bucket() { :; }

leave_node() { :; }

# shellcheck shell=bash
# A part of mounter.sh, in place of fuse.sh: buckets that the first node copies to $TOW_BUCKETS/KEY on shared storage, and
# writes back. KEY.sent lists the files as they were when the bucket last had them all. Nothing is deleted in a bucket.

prepare_node() { (umask 077 && mkdir -p "$TOW_BUCKETS"); }

# What an earlier run has changed goes back first, or the copy would write over it.
open_bucket() {
  flush_bucket "$@" || return
  rm -f "$TOW_BUCKETS/$1.sent"
  mkdir -p "$TOW_BUCKETS/$1" && copy_directory "$2" "$TOW_BUCKETS/$1" 2>&1 || return
  # Some file systems count whole seconds.
  list_copy "$TOW_BUCKETS/$1" >"$TOW_BUCKETS/$1.sent" && sleep 1
}

list_copy() { find "$1" -type f -printf '%s,%T@,%C@ %p\0' | LC_ALL=C sort -z; }

seal_bucket() { :; }

check_bucket() { :; }

flush_bucket() (
  [[ " $* " != *' --read-only '* && -e $TOW_BUCKETS/$1.sent ]] || exit 0
  copy=$TOW_BUCKETS/$1 && stage=$(mktemp -d "$copy.XXXXXX") || exit
  trap 'rm -rf --one-file-system "$stage"' EXIT
  set -o pipefail
  sleep 1
  # This host's cache may hide what another node has written.
  find "$copy" -print0 | xargs -0 stat --cached=never &>/dev/null
  # A line that is in the new list alone stands once among these.
  list_copy "$copy" >"$stage/list" && LC_ALL=C sort -z "$stage/list" "$copy.sent" "$copy.sent" | LC_ALL=C uniq -zu | LC_ALL=C sed -z 's/^[^ ]* //' |
    xargs -0r cp --symbolic-link --parents -t "$stage" &&
    { [[ ! -d $stage$copy ]] || upload_directory "$stage$copy" "$2"; } && mv "$stage/list" "$copy.sent" && exit
  echo "the files are kept in $copy"
  exit 1
) 2>&1

close_bucket() { :; }

leave_node() { :; }

# shellcheck shell=bash
# read_output BUDGET LINES OFFSET FILE: the section `file` with the offset at which it starts to read, and then
# `bytes` with up to BUDGET of them. With an empty OFFSET, it starts at the last LINES lines, or at the top for 0.
# A file that is not there has the section `absent` instead.
read_output() {
  local budget=$1 lines=$2 offset=$3 file=$4 size
  section file
  if [[ ! -f $file ]]; then
    is_absent "$file" || { echo "$file is not a file that can be read" >&2 && return 1; }
    section absent
    return
  fi
  # This host's cache may hide that the file has grown. Where stat cannot get past it, opening does on NFS.
  size=$(stat -L --cached=never -c %s "$file" 2>/dev/null || wc -c <"$file") || return
  [[ -n $offset || $lines == 0 ]] || offset=$((size - $(tail -n "$lines" "$file" | wc -c)))
  # A requeued job may start its file anew.
  ((${offset:=0} >= 0 && offset <= size)) || offset=0
  echo "$offset"
  section bytes
  dd if="$file" bs=1M iflag=skip_bytes,count_bytes skip="$offset" count="$budget" status=none
}

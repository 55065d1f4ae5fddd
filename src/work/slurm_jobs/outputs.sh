# shellcheck shell=bash
# read_output BUDGET LINES OFFSET FILE: the section `file` with the offset at which it starts to read, and then
# `bytes` with up to BUDGET of them. With an empty OFFSET, it starts at the top. If LINES is not 0 then, it reads nothing yet:
# the section `tail` has the offsets of the last LINES lines, and `text` what `without_redraws` makes of them.
# A file that is not there has the section `absent` instead.
read_output() {
  local budget=$1 lines=$2 offset=$3 file=$4 size is_tail=''
  section file
  if [[ ! -f $file ]]; then
    is_absent "$file" || { echo "$file is not a file that can be read" >&2 && return 1; }
    section absent
    return
  fi
  # This host's cache may hide that the file has grown. Where stat cannot get past it, opening does on NFS.
  size=$(stat -L --cached=never -c %s "$file" 2>/dev/null || wc -c <"$file") || return
  [[ -n $offset || $lines == 0 ]] || { is_tail=1 && offset=$((size - $(tail -n "$lines" "$file" | wc -c))); }
  # A requeued job may start its file anew.
  ((${offset:=0} >= 0 && offset <= size)) || offset=0
  echo "$offset"
  if [[ -n $is_tail ]]; then
    section tail
    echo "$offset $size"
    section text
    without_redraws "$file" "$offset" "$size" "$budget"
    return
  fi
  section bytes
  dd if="$file" bs=1M iflag=skip_bytes,count_bytes skip="$offset" count="$budget" status=none
}

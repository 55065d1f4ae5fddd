# shellcheck shell=bash
# read_logs BUDGET [NAME OFFSET]...: prints what is new in each log, in order, up to BUDGET bytes.
# $written_here is set if no other host writes them.
read_logs() {
  local budget=$1 size name length fresh='' logs=()
  local -A sizes=()
  shift
  # This host's cache may hide that a log has grown. Where stat cannot get past it, opening does on NFS.
  if [[ -n $written_here ]]; then
    :
  elif stat --cached=never . &>/dev/null; then
    fresh=--cached=never
  else
    true <. && for name in *.log; do true <"$name"; done 2>/dev/null
  fi
  for name in *.log; do [[ -z $fresh && ! -s $name ]] || logs+=("$name"); done
  ((${#logs[@]} == 0)) || while read -r size name; do sizes[$name]=$size; done < <(stat $fresh -L -c '%s %n' -- "${logs[@]}" 2>/dev/null)
  while (($# && budget)); do
    length=$((${sizes[$1.log]:-0} - $2))
    if ((length > 0)); then
      ((length < budget)) || length=$budget
      budget=$((budget - length))
      section "$1"
      dd if="$1.log" bs=1M iflag=skip_bytes,count_bytes skip="$2" count="$length" status=none || return
    fi
    shift 2
  done
  section ranks
  for name in rank[s]; do
    [[ $name == ranks ]] || break
    [[ -z $fresh ]] || stat $fresh ranks >/dev/null
    mapfile logs <ranks
    printf %s "${logs[@]}"
  done
}

# find_tails LINES NODES MOST: for each log, the section `tail:NAME` with the offsets at which its part of a node's last
# LINES lines begins and ends, and the section NAME with what `without_redraws` makes of that.
find_tails() {
  local rank name left lines bytes size listed
  # A name that is looked up before another host has made it stays missing.
  printf -v listed ' %s ' *.log
  for ((rank = 0; rank < $2; rank++)); do
    left=$1
    for name in "run-$rank" "setup-$rank"; do
      [[ $listed == *" $name.log "* ]] || continue
      size=$(wc -c <"$name.log") || continue
      read -r lines bytes < <(tail -n "$left" "$name.log" | wc -lc)
      ((bytes < size)) || bytes=$size
      section "tail:$name"
      echo "$((size - bytes)) $size"
      section "$name"
      ((bytes == 0)) || without_redraws "$name.log" "$((size - bytes))" "$size" "$3"
      left=$((size > bytes ? 0 : left - lines))
    done
  done
}

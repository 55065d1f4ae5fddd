# shellcheck shell=bash
# Runs the scripts that arrive on stdin, each after a line `MODE BYTES`. Results are framed by
# $tow_delimiter, so that banners cannot pass for them. A script that arrives cut short is never run.
section() { printf '\n%s section %s\n' "$tow_delimiter" "$1"; }

tow_receive() {
  local LC_ALL=C
  IFS= read -r -N "$1" tow_script
}

tow_chunks() {
  local size
  while read -r size && ((size)); do head -c "$size"; done
}

tow_serve() {
  local tow_mode tow_size tow_script tow_errors
  tow_delimiter=$1
  while read -r ${2:+-t "$2"} tow_mode tow_size && tow_receive "$tow_size"; do
    [[ $tow_mode != here ]] || { eval "$tow_script"; continue; }
    printf '%s begin\n' "$tow_delimiter"
    if [[ $tow_mode == feed ]]; then
      { tow_errors=$(tow_chunks | { (eval "$tow_script") 2>&1 >&3 3>&-; set -- $?; cat >/dev/null; exit "$1"; }); } 3>&1
    else
      { tow_errors=$(eval "$tow_script" 2>&1 >&3 3>&- </dev/null); } 3>&1
    fi
    printf '\n%s status %d\n%s\n%s done\n' "$tow_delimiter" $? "${tow_errors:0:20000}" "$tow_delimiter"
  done
  exit
}

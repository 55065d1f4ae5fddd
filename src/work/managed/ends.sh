# shellcheck shell=bash
# show_log LOG MEMBERS_FILE: the section `run`, and then `log` with the end of it, or `absent`, or
# neither if it cannot be read. `unstarted` follows `absent` if the log was not merely purged: the
# submission's list of members is older, and would have gone first.
show_log() {
  local text
  section run
  if [[ ! -e $1 && -e $2 ]]; then
    section absent
    section unstarted
  elif text=$(tail -c 1000 "$1" 2>/dev/null); then
    section log
    echo "$text"
  elif is_absent "$1"; then
    section absent
  fi
}

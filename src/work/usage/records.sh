# shellcheck shell=bash
# show_records last|outline|all DIRECTORY RANKS_FILE PATH...: the section `work`, and one for each of the nodes' records among the
# PATHs, by its name. Then `places` from RANKS_FILE, if one is named. `read` follows unless something could not be read.
shopt -s nullglob
show_records() {
  local file lines at stride status=0
  section work
  (($# > 3)) || can_list "$2" 2>/dev/null || is_absent "$2" || return 0
  for file in "${@:4}"; do
    mapfile -t lines <"$file" || status=1
    section "${file##*/}"
    stride=$((${#lines[@]} / 20 + 1))
    [[ $1 != all ]] || stride=1
    # The last line may be half written.
    [[ $1 == last ]] || for ((at = 0; at < ${#lines[@]} - 3; at += stride)); do printf '%s\n' "${lines[at]}"; done
    printf '%s\n' "${lines[@]:${#lines[@]} > 3 ? ${#lines[@]} - 3 : 0}"
  done
  [[ -z $3 ]] || { section places && grep -as '^places ' "$3"; }
  ((status)) || section read
}

section now
printf '%(%s)T' -1

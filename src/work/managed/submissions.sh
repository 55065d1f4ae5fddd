# shellcheck shell=bash
# list_submissions LAUNCH_DIRECTORY: a line for each that Slurm took, oldest first:
#   NAME SLURM_ID TASK array|single [INDEX:]MEMBER.ATTEMPT...
# One whose answer was lost has no receipt until it starts, so its id comes from `$queue`, which
# has lines of NAME|SLURM_ID|DIRECTORY. Fails if anything cannot be read.
list_submissions() {
  local names name id members
  names=$(set -o pipefail && find "$1/slurm/" -name '*.members' -printf '%T@ %f\n' | sort -n) || return
  while read -r _ name; do
    name=${name%.members}
    [[ -n $name ]] || continue
    id=$(read_optional "$1/slurm/$name.id") && members=$(<"$1/slurm/$name.members") || return
    [[ -n $id || $'\n'${queue:-} != *$'\n'"$name|"* ]] || { id=$'\n'$queue && id=${id#*$'\n'"$name|"} && id=${id%%|*}; }
    [[ -z $id ]] || echo "$name ${id##*[$'\n' ]} $members"
  done <<<"$names"
}

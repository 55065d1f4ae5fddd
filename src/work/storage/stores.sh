# shellcheck shell=bash
# list_stores DIRECTORY: a line `KIB CHANGED_AT NAME` for each. A directory that is there and cannot be read is an error.
list_stores() {
  local name
  ! is_absent "$1" || return 0
  can_list "$1" && cd "$1" || return
  for name in *; do
    [[ ! -d $name/files ]] || echo "$(du -skx "$name" | cut -f1) $(find "$name/files" -xdev -printf '%Ts\n' | sort -n | tail -n 1) $name"
  done 2>/dev/null
}

# delete_store DIRECTORY NAME: the section `used` has the ids of the user's Slurm jobs that mount it, and then it stays.
delete_store() {
  local jobs id dir users=()
  jobs=$(squeue --noheader --all --user="$UID" --format='%A %Z') || return
  while read -r id dir; do
    [[ $dir != */.towline/* ]] || ! read_optional "$dir/mounted" | cut -d' ' -f1 | grep -qxF -- "$2" || users+=("$id")
  done <<<"$jobs"
  if ((${#users[@]})); then section used && echo "${users[*]:0:5}"; else remove_tree "$1/$2"; fi
}

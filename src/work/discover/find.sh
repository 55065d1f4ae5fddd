# shellcheck shell=bash
# find_all ROOT KNOWN...: shows what is in Towline's directories, less the known. A directory that
# cannot be read gets the section `unreadable`.
find_all() {
  local root dir known=" ${*:2} " queue
  queue=$(squeue --noheader --all --user="$UID" --format='%j|%F|%Z') || return
  # A job that was launched with another `workdir` shows where that is.
  while IFS= read -r root; do
    for dir in "$root"/{allocations,jobs}; do
      can_list "$dir" 2>/dev/null || is_absent "$dir" || unreadable "$dir"
    done
    for dir in "$root"/allocations/*-????????; do
      ! is_unknown "$dir" || show_allocation "$dir"
    done
    for dir in "$root"/jobs/[0-9]*-????????; do
      [[ ! -d $dir || $known == *" ${dir##*-} "* ]] || show_launch "$dir"
    done
  done < <({ echo "$1"; sed -nE 's,^.*\|[0-9]+\|(/.*/\.towline)/(allocations|jobs)/.*,\1,p' <<<"$queue"; } | sort -u)
  true
}

unreadable() { section unreadable && printf %s "$1"; }

is_unknown() {
  [[ -d $1 ]] || return
  newest_hold "$1" || { unreadable "$1"; return 1; }
  [[ -n $hold && $known != *" ${1##*/}-${hold##*-} "* ]] || return
  [[ -e $hold/record.json ]] || ! is_absent "$hold/record.json" || return
  [[ $queue$'\n' != *"/${1##*/}/${hold##*/}"$'\n'* ]] || return 0
  [[ $(cat "$hold/released" 2>/dev/null) != down ]] || return
  # Another computer may be submitting it this very moment.
  [[ -e $hold/slurm-job-id || -e $hold/released || -z $(find "$hold/record.json" -mmin -5) ]]
}

# shellcheck shell=bash
# find_all ROOT KNOWN...: prints the records of what is in Towline's directories, less the known.
find_all() {
  local root dir known=" ${*:2} "
  # A job that was launched with another `workdir` shows where that is.
  while IFS= read -r root; do
    for dir in "$root"/allocations/*-????????; do show_allocation "$dir"; done
    for dir in "$root"/jobs/[0-9]*-????????; do show_launch "$dir"; done
  done < <({ echo "$1"; squeue --noheader --all --user="$UID" --format=%Z | sed -nE 's,(/\.towline)/(allocations|jobs)/.*,\1,p'; } | sort -u)
}

show_allocation() {
  local hold
  hold=$(printf '%s\n' "$1"/hold-* | sort -V | tail -n 1)
  [[ -e $hold/record.json && $known != *" ${1##*/}-${hold##*-} "* && $(cat "$hold/released" 2>/dev/null) != down ]] || return 0
  # Another computer may be submitting it this very moment.
  [[ -e $hold/slurm-job-id || -n $(find "$hold/record.json" -mmin +5) ]] || return 0
  section allocation
  cat "$hold/record.json"
  section autostop
  cat "$hold/autostop"
  section jobs
  find "$1"/hold-*/jobs -mindepth 2 -maxdepth 2 -path '*/jobs/[0-9]*/job.json' -exec cat {} +
  section events
  cat "$1"/hold-*/events
}

show_launch() {
  local receipt
  [[ -e $1/launch.json && $known != *" ${1##*-} "* ]] || return 0
  section launch
  cat "$1/launch.json"
  section slots
  while IFS= read -r receipt; do
    echo "${receipt##*/} $(tail -n 1 "$receipt") $(<"${receipt%.id}.members")"
  done < <(find "$1/slurm" -name '*.id' -printf '%T@ %p\n' | sort -n | cut -d' ' -f2-)
}

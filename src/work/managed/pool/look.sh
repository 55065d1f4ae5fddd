# shellcheck shell=bash
# Reads a pool's directory and its journals. Each function fails if something that is there cannot be read.
shopt -s nullglob
fresh=--cached=never
stat $fresh / &>/dev/null || fresh=

# show_pool DIRECTORY: the sections `workers`, `queued` if any entry is, or else `silent` if a worker has not beaten
# for a minute, `wrote`, and `down` if it was taken down.
show_pool() {
  local names
  [[ -d $1/workers && -d $1/queue ]] || (umask 077 && mkdir -p "$1"/{workers,queue}) || return
  true <"$1/" && true <"$1/workers/" && true <"$1/queue/" || return
  names=("$1"/workers/*)
  section workers
  printf '%s\n' "${names[@]##*/}"
  names=("$1"/queue/[0-9]*)
  if ((${#names[@]})); then
    section queued
  elif [[ -n $(find "$1/workers" -type f -mmin +1 -print -quit 2>/dev/null) ]]; then
    section silent
  fi
  # By a listing, since a name that is looked up before another host has made it stays missing.
  for names in "$1"/{wrot[e],dow[n]}; do section "${names##*/}" && head -c 1000 "$names" || return; done
}

# show_size ID FILE
show_size() {
  section "size-$1"
  [[ ! -e $2 ]] || cat "$2"
  [[ -e $2 ]] || is_absent "$2"
}

# show_journals ID DIRECTORY [NAME OFFSET]...: a section `journal-ID-NAME` with what is new in each, within $budget bytes.
# The section `more` says that some is left.
show_journals() {
  local id=$1 dir=$2 at files sizes size name length
  local -A offsets=()
  for ((at = 3; at < $#; at += 2)); do length=$((at + 1)) && offsets[${!at}]=${!length}; done
  true 2>/dev/null <"$dir/" || { is_absent "$dir"; return; }
  files=("$dir"/*)
  ((${#files[@]})) || return 0
  [[ -n $fresh ]] || for name in "${files[@]}"; do true <"$name"; done
  sizes=$(cd "$dir" && stat $fresh -c '%s %n' -- "${files[@]##*/}") || return
  while read -r size name; do
    [[ $name != *[!-0-9A-Za-z_.]* ]] || continue
    length=$((size - ${offsets[$name]:-0}))
    ((length <= budget)) || { length=$budget && section more; }
    ((length > 0)) || continue
    budget=$((budget - length))
    section "journal-$id-$name"
    dd if="$dir/$name" bs=1M iflag=skip_bytes,count_bytes skip="${offsets[$name]:-0}" count="$length" status=none || return
  done <<<"$sizes"
}

#!/bin/bash
# mounts.sh SOURCE DESTINATION: shows a file mount at an absolute path of the host: by a link, or by
# a copy if something of the user's is there. SOURCE is OWNER/mounts/DESTINATION, where OWNER is an
# allocation's directory or a snapshot. It fails if other running work has its own files there.
#
# An allocation that got no link of its own leaves a note, and each of its jobs tries again with
# `mounts.sh NOTE`.
#
# `mounts.sh TARGET DESTINATION inside|outside` shows a store or a bucket, which only a link can do.
source=$1 destination=${2:-}

link_storage() {
  mkdir -p "${destination%/*}/" && { [[ -L $destination || ! -e $destination ]] || rmdir "$destination"; } && ln -sfnT "$source" "$destination"
  [[ $(readlink "$destination") == "$source" ]] && exit 0
  echo "tow: cannot mount anything at $destination; move what is there away, or choose another path" >&2
  exit 1
}

# The way through the job's home may lead into the real one, as .cache does. Each such link gives way to a directory of links.
keep_inside_home() {
  local at=$HOME part parts real
  [[ $destination != "$TOW_WORKDIR"/* ]] || return 0
  IFS=/ read -r -a parts <<<"${destination#"$HOME"/}"
  for part in "${parts[@]:0:${#parts[@]}-1}"; do
    at+=/$part
    [[ -L $at ]] || continue
    real=$(readlink -f "$at")
    rm "$at" && mkdir "$at" && find "$real" -mindepth 1 -maxdepth 1 -exec ln -s -t "$at" {} +
  done
}

if [[ ${3:-} == inside ]]; then
  keep_inside_home
  if [[ -e $destination && ! -L $destination ]] && ! rmdir "$destination" 2>/dev/null; then
    aside=$destination.before-$(date +%Y%m%dT%H%M%S)
    mv -T "$destination" "$aside" && echo "tow: what was at the mount's path is now ${aside##*/}" >&2
  fi
  echo "$destination" >>"$TOW_HOLD/links"
  link_storage
fi
[[ $# != 1 ]] || { source=$(readlink "$1") && destination=${source#"${TOW_HOLD%/*}/mounts"}; } || exit 0
owner=${source%"/mounts$destination"}
[[ $# != 3 ]] || owner=$TOW_HOLD
note=$TOW_HOLD/unplaced-$SLURMD_NODENAME/$(sha1sum <<<"$destination" | cut -c -40)

leave_note() { [[ $owner == */snapshots/* ]] || { mkdir -p "${note%/*}" && ln -sfnT "$source" "$note"; }; }

# sent PATH FIND_ACTION...: the files there, less what a job has plainly added. A snapshot's own are read-only.
sent() {
  local own=()
  [[ $(readlink -m "$1") != */.towline/snapshots/* ]] || own=(! \( -type f -perm -u+w \))
  find -H "$1" -name __pycache__ -prune -o ! -type d "${own[@]}" "${@:2}" 2>/dev/null
}

describe() {
  sent "$1" -printf '%s %P %l\n' | LC_ALL=C sort
  sent "$1" -type f -print0 | LC_ALL=C sort -z | xargs -0r cat | sha1sum
}

is_same() { [[ $(describe "$1") == "$(describe "$2")" ]]; }

# Prints `OWNER|SLURM_JOB` for the user's other work that can see the destination. If that has storage linked there, its file `mounted` is an OWNER too.
neighbours() {
  local where=(--nodelist="$SLURMD_NODENAME") jobs id dir name
  case $(stat -f -c %T "$parent") in nfs* | lustre | gpfs | beegfs | fhgfs | ceph | panfs | wekafs | smb* | cifs | fuse*) where=() ;; esac
  [[ $(stat -c %d "$parent") != "$(stat -c %d "$owner")" ]] || where=()
  unset "${!SQUEUE_@}"
  jobs=$(squeue --noheader --all --user="$UID" --states=RUNNING,SUSPENDED "${where[@]}" --format='%A %Z') || return
  while read -r id dir; do
    case $id:$dir in
      "$SLURM_JOB_ID":*) continue ;;
      */allocations/*/hold-*) echo "${dir%/*}|$id" ;;
      */.towline/jobs/*) while read -r name; do echo "${dir%/*/*}/snapshots/$name|$id"; done 2>/dev/null <"$dir/snapshots" ;;
    esac
    ! cut -d' ' -f2- "$dir/mounted" 2>/dev/null | grep -qxF -- "${link:-/}" || echo "$dir/mounted|$id"
  done <<<"$jobs"
  true
}

# is_in_the_way OWNER: whether showing our files would change what that one sees.
is_in_the_way() {
  local theirs=$1/mounts$destination name
  [[ $1 != */mounted ]] || return 0
  [[ ! $1 -ef $owner ]] || return
  if [[ -n $link ]]; then
    [[ $(readlink -m "$link") != "$(readlink -m "$1")"/mounts/* ]] || return 0
    # It may be sharing another's link.
    [[ -e $1/mounts$link ]] && is_same "$1/mounts$link" "$link"
    return
  fi
  [[ -e $theirs ]] || return
  # A copy would write over each file of theirs that has the same name, or through its link.
  while IFS= read -r -d '' name; do
    name=${name:+/$name}
    [[ -e $theirs$name ]] || continue
    [[ ! $destination$name -ef $theirs$name ]] || return 0
    is_same "$theirs$name" "$source$name" || return 0
  done < <(find "$source" ! -type d -printf '%P\0')
  false
}

parent=${destination%/*}/
until [[ -d $parent ]]; do parent=${parent%/*/}/; done
# Two jobs may get here at once.
if command -v flock >/dev/null && exec 9<"$parent"; then flock --wait 20 9; fi 2>/dev/null
[[ ! $destination -ef $source ]] || exit 0

# The outermost link on the way that Towline made for someone else.
link='' at=''
IFS=/ read -r -d '' -a parts < <(printf %s "${destination#/}")
for part in "${parts[@]}"; do
  at+=/$part
  [[ -L $at ]] && target=$(readlink "$at") && [[ $target == */.towline[/-]* && $target != "$owner"/* ]] && link=$at && break
done

if [[ -n $link || (-e $destination && $# != 3) ]]; then
  others=$(neighbours) || { echo "tow: Slurm does not say who else uses $destination; try again" >&2 && exit 1; }
  while IFS= read -r other; do
    [[ -n $other ]] || continue
    is_in_the_way "${other%|*}" || continue
    [[ $# == 3 ]] || leave_note
    if [[ -n $link && $# != 3 && $other != */mounted\|* ]] && is_same "$destination" "$source"; then
      [[ $# == 1 || $target == */snapshots/* ]] ||
        echo "tow: file_mounts $destination is shared with ${target%%/mounts/*}, which has the same files; a sync of that changes them here too." >&2
      exit 0
    fi
    echo "tow: file_mounts $destination is in use on $SLURMD_NODENAME, with other files, by your Slurm job ${other##*|} (${other%|*})." >&2
    echo "tow: end that job, or use a destination below ~/ or in the workdir, which is this one's own." >&2
    exit 1
  done <<<"$others"
fi
rm -f "$note"
[[ -z $link || $link == "$destination" ]] || rm "$link" || exit
if [[ $# == 3 ]]; then
  link_storage
elif [[ -n $link || ! -e $destination ]]; then
  mkdir -p "${destination%/*}/" && ln -sfnT "$source" "$destination"
elif [[ ! -d $source ]]; then
  is_same "$source" "$destination" || cp -f "$source" "$destination"
else
  # A file that is already right may be in use, and read-only.
  sums=$(cd "$source" && find . -type f -exec sha1sum {} +)
  if (cd "$destination" && sha1sum --check --status <<<"$sums") 2>/dev/null; then
    cp -Rn "$source/." "$destination" 2>/dev/null || :
  else
    cp -Rf "$source/." "$destination"
  fi
fi

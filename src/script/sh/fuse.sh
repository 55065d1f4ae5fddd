# shellcheck shell=bash
# A part of mounter.sh: buckets that rclone mounts at $TOW_BUCKETS/KEY. Its cache on this node tells what is not uploaded
# yet, so it needs no port to be asked on. Each function takes KEY URL OPTION..., and prints why if it fails.

cache=$TOW_BUCKETS/on-$SLURMD_NODENAME
# By key, for the mounts of this mounter's own: rclone, and the process that unmounts if this one is killed.
declare -A rclones=() guards=()

is_mounted() { grep -qF "/${TOW_BUCKETS##*/}/$1 " /proc/self/mountinfo; }

unmount() { "$(command -v fusermount3 || echo fusermount)" -uz "$1" 2>/dev/null; }

last_error() { { tail -n 1 "$cache/$1/log"; grep -aE 'ERROR|CRITICAL|Fatal|Error:' "$cache/$1/log"; } | tail -n 1 | cut -c 1-500 | sed -E 's/^[0-9/]+ [0-9:]+ //'; }

# A job that was killed outright has left its mounts, dead. One whose guard lives stays, since its job may still write there.
prepare_node() {
  local point
  while read -r _ _ _ _ point _; do
    [[ $(LC_ALL=C timeout 5 stat -f "$point" 2>&1) != *'not connected' ]] || is_guarded "$point" || unmount "$point"
  done < <(grep -E "/\.towline-[^ /]*/[0-9a-f]+ .* fuse\.rclone .*user_id=$UID," /proc/self/mountinfo)
  share_scratch "$TOW_BUCKETS" && mkdir -p "$cache"
}

is_guarded() { readlink /proc/[0-9]*/fd/5 2>/dev/null | grep -qxF "$1"; }

open_bucket() {
  local point=$TOW_BUCKETS/$1 remote option options=() known until=$((SECONDS + 10 * ${TOW_RUNNER_MINUTE:-60}))
  is_mounted "$1" && return
  command -v rclone >/dev/null || { echo "$SLURMD_NODENAME has no rclone; see the setting \`buckets\`" && return 1; }
  reach_bucket "$2" 2>&1 && mkdir -p "$point" "$cache/$1" 2>&1 || return
  known=$(rclone mount --help 2>&1)
  # An older rclone reads in one stream.
  for option in "${@:3}"; do [[ $option != --vfs-read-chunk-streams=* || $known == *chunk-streams* ]] && options+=("$option"); done
  # Slurm's signals must not reach rclone, which would drop its uploads. So it is no descendant, and has a session of its own.
  guards[$1]=$(set -m; guard "$1" "$remote" "${options[@]}" </dev/null &>"$cache/$1/log" 9>&- & echo $!)
  until read -r "rclones[$1]" <"$cache/$1/pid" && is_mounted "$1"; do
    [[ -z ${rclones[$1]} ]] || is_alive "${rclones[$1]}" || { last_error "$1" && return 1; }
    ((SECONDS < until)) || { echo 'rclone was given ten minutes' && last_error "$1"; return 1; }
    sleep 0.05
  done 2>/dev/null
}

# Nothing may be written to the directory beneath, should the mount go. Nodes may share that directory, and need to write to it to mount.
seal_bucket() { [[ -z ${guards[$1]} ]] || chmod 000 "/proc/${guards[$1]}/fd/5"; }

is_alive() { [[ -e /proc/$1/fd/1 ]]; }

# guard KEY REMOTE OPTION...: runs rclone for as long as this mounter lives.
guard() {
  local point=$TOW_BUCKETS/$1
  set +m
  trap '' TERM
  exec 5<"$point" 6<> <(:)
  {
    # shellcheck disable=SC2016
    setsid sh -c 'echo $$ >"$0" && exec rclone mount "$@"' "$cache/$1/pid" "$2" "$point" --cache-dir "$cache/$1" --log-level NOTICE "${@:3}"
    # A mount whose rclone was killed stays, and refuses everything.
    rmdir "$point" 2>/dev/null
  } 5<&- 6<&- &
  while is_alive $$; do read -r -t 0.5 -u 6 _; done
  remove_mount "$1"
  rmdir "$point" 2>/dev/null
}

remove_mount() {
  local pid
  unmount "$TOW_BUCKETS/$1"
  # The number of one that died long ago may be another program's by now.
  read -r pid <"$cache/$1/pid" && [[ /proc/$pid/fd/1 -ef $cache/$1/log ]] && kill -KILL "$pid"
} 2>/dev/null

check_bucket() {
  [[ -n ${guards[$1]} ]] || return 0
  # A look that Slurm's TERM has cut short says nothing.
  is_alive "${rclones[$1]}" && { is_mounted "$1" || (($? != 1)); } && return
  last_error "$1"
  false
}

# list_unsent KEY [FIND_TEST...]: the paths below the cache's `vfs` that are neither uploaded nor kept, each ended by a NUL.
list_unsent() (
  tests=("${@:2}")
  [[ ! -e $cache/$1/kept ]] || tests+=(-cnewer "$cache/$1/kept")
  cd "$cache/$1/vfsMeta" || exit 0
  paths=()
  # rclone empties a file's record before it writes it anew, so only one that says so is clean.
  while IFS= read -r -d '' path; do paths+=("$path"); done < <(grep -rLZE '"Dirty": *false' .)
  cd ../vfs || exit 0
  for ((at = 0; at < ${#paths[@]}; at += 500)); do find "${paths[@]:at:500}" -maxdepth 0 "${tests[@]}" -print0; done
) 2>/dev/null

# Waits for the uploads of what has been written until now. A file that another job still has open is that job's to wait for.
flush_bucket() {
  local until=$((SECONDS + 2)) closed_by moved_at=$SECONDS left last='' sent mark=0 open delay=0 option
  [[ -n ${guards[$1]} ]] || return 0
  for option; do [[ ! $option =~ ^--vfs-write-back=([0-9]+)s$ ]] || delay=${BASH_REMATCH[1]}; done
  # rclone hears of a file's closing a moment after its program has ended.
  closed_by=$(date -d '2 seconds' +@%s.%N)
  while :; do
    open=
    ((SECONDS <= until)) || open=$(find "/proc/${rclones[$1]}/fd" -perm -u+w -lname "$cache/$1/vfs/*" -printf '%l\n' 2>/dev/null)
    left=$(list_unsent "$1" ! -newerct "$closed_by" | grep -zcvxFf <(echo "${open//"$cache/$1/vfs"/.}"))
    ((left)) || return 0
    sent=$(sed -n 's/^wchar: //p' "/proc/${rclones[$1]}/io" 2>/dev/null)
    if [[ $left != "$last" ]] || ((sent > mark + 1000000)); then last=$left mark=$sent moved_at=$SECONDS; fi
    { is_alive "${rclones[$1]}" && ((SECONDS - moved_at < delay + 2 * ${TOW_RUNNER_MINUTE:-60})); } || break
    if ((SECONDS <= until)); then sleep 0.1; else sleep 1; fi
  done
  last_error "$1"
  keep_unsent "$@"
  false
}

# Copies what is not uploaded to shared storage, since this node's disk is about to be given back.
keep_unsent() {
  local kept=$dir/unsent/$SLURMD_NODENAME path count=0
  while IFS= read -r -d '' path; do
    # The path starts with the remote's name.
    set -- "$1" "$kept/${path#./*/}"
    mkdir -p "${2%/*}" && cp -p "$cache/$1/vfs/$path" "$2.part" && mv "$2.part" "$2" && count=$((count + 1)) || return
  done < <(list_unsent "$1")
  ((count == 0)) || { touch "$cache/$1/kept" && echo "what was not uploaded is kept in $kept"; }
}

close_bucket() {
  [[ -n ${guards[$1]} ]] || return 0
  # First, or it would remove a directory on which another node may still have its mount.
  kill -KILL -- "-${guards[$1]}"
  remove_mount "$1"
  keep_unsent "$@" && rm -rf --one-file-system "${cache:?}/$1"
}

leave_node() { rmdir "$cache" && ! compgen -G "$TOW_BUCKETS/on-*" >/dev/null && rmdir "$TOW_BUCKETS"/* "$TOW_BUCKETS"; } 2>/dev/null

# shellcheck shell=bash
# Takes an upload: a gzipped tar stream on stdin. It is unpacked in `$stage`, a fresh directory in
# `uploads`, and its last member `plan` then moves the files into the current directory. So each file
# appears whole or not at all. `$kept` is where the plan puts what is in their way.

receive() {
  (umask 077 && mkdir -p "$stage") || return
  trap keep_only_large EXIT
  tar -xzpf - --no-same-owner --warning=no-timestamp -C "$stage" || return
  shopt -s nullglob dotglob
  # shellcheck source=/dev/null
  . "$stage/plan"
}

# With `node_workdirs`, gives the other nodes' homes what has just arrived. A node's file `sent` lists its files as they
# came, and any other version is set aside.
share_with_nodes() {
  local node path
  # Patterns are matched in a listing. A name that is looked up before the head has made it stays missing.
  for node in node[s]/*/hom[e]; do
    node=${node%/home}
    grep -z '^home/' "$stage/paths" | grep -zv '^home/\.cache\(/\|$\)' >"$stage/shared" || return 0
    while read -r _ _ path; do set_aside "$node/$path" || return; done < <(describe_shared "$node" | grep -vxFf "$node/sent")
    tar -c --null --no-recursion -T "$stage/shared" | tar -xp --keep-directory-symlink --warning=no-timestamp -C "$node" || return
    describe_shared "$node" >>"$node/sent"
  done
}

describe_shared() { (cd "$1" && xargs -0 stat --printf '%F|%s %Y %n\n' -- <"$stage/shared") 2>/dev/null | sed -n '/^directory|/!s/^[^|]*|//p'; }

# What has come of large files is kept for the next upload.
keep_only_large() {
  local large=("$stage"/large/*)
  if [[ -e ${large[0]:-} ]]; then
    find "$stage" -mindepth 1 -maxdepth 1 ! -name large -exec rm -rf --one-file-system {} +
  else
    rm -rf --one-file-system "$stage"
  fi
}

# join_large KEY OFFSET STAGED_PATH
join_large() {
  local file=$stage/large/$1
  if (($2)); then
    # Without its start, the file would get a hole.
    (($(stat -c %s "$file") >= $2)) && truncate --size="$2" "$file" &&
      dd if="$file.rest" of="$file" bs=4M oflag=seek_bytes seek="$2" conv=notrunc status=none &&
      touch -r "$file.rest" "$file" && chmod --reference="$file.rest" "$file" && rm -f "$file.rest" || return
  fi
  mkdir -p "$stage/${3%/*}" && mv -T "$file" "$stage/$3"
}

set_aside() { mkdir -p "$kept/${1%/*}" && mv -T "$1" "$kept/$1"; }

# place NUMBER COUNT DIRECTORY
place() (
  files=("$stage/$1"/*)
  # An older version would stay in place of a file that a purge has taken.
  ((${#files[@]} == $2)) || { section vanished && exit 1; }
  (($2)) || exit 0
  cd -P "$stage/../.." && root=$PWD && cd "$OLDPWD" || exit
  { [[ -d ./$3 ]] || mkdir -p "./$3"; } && cd -P "./$3" || exit
  # A link may lead to another file system, where a move is a copy. That must not be seen half done.
  if [[ $PWD != "$root"/* ]]; then
    beside=$(mktemp -d .tow-upload-XXXXXX) || exit
    trap 'rm -rf --one-file-system "$beside"' EXIT
    move_into "$beside" "${files[@]}" || exit
    files=("$beside"/*)
  fi
  move_into . "${files[@]}"
)

# move_into DIRECTORY FILE...
move_into() {
  if (($# < 200)); then mv -f -t "$1" -- "${@:2}"; else printf '%s\0' "${@:2}" | xargs -0 mv -f -t "$1" --; fi
}

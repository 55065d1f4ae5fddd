# shellcheck shell=bash
# For a job that was retried with `--workdir`: lays the workdir of the snapshot $overlay over its own.
#
# Only what differs from the last snapshot, or is missing, is copied, so what the job did to any other
# file stands. Its own version of a file that is replaced goes to $dir/replaced. Nothing is deleted.
# The empty file $dir/.laid-SNAPSHOT-OVERLAY names the last snapshot, and every step is safe to repeat.
on_copied=lay_over

lay_over() {
  local snapshots=${TOW_SNAPSHOT%/*} stem=$dir/.laid-${TOW_SNAPSHOT##*/} last=${TOW_SNAPSHOT##*/} marker path whole=''
  local kept paths=() set_aside=0
  local -A known=()
  for marker in "$stem"-*; do [[ $marker == *'*' ]] || last=${marker##*-}; done
  [[ $last != "$overlay" ]] || return 0
  printf -v kept '%s/replaced/%(%Y%m%dT%H%M%S)T' "$dir" -1
  # Without the last snapshot, every file that differs counts as the job's own.
  describe_tree old "$snapshots/$last/home/sky_workdir" 2>/dev/null || known=()
  describe_tree new "$snapshots/$overlay/home/sky_workdir" && TOW_SNAPSHOT=$snapshots/$overlay is_as_launched || return
  mkdir -p "$dir/home/sky_workdir" || return
  for path in "${paths[@]}"; do
    [[ -n $whole && $path == "$whole"/* ]] || lay_path || return
  done
  rm -f "$stem"-* && : >"$stem-$overlay" || return
  ((set_aside == 0)) || note "new files replace $set_aside of this job's own, which are kept in $kept"
}

# Brings $path up to date. A new directory is copied whole, and is then named by `whole`.
lay_path() {
  local place=$dir/home/sky_workdir/$path new=${known[new/$path]} old=${known[old/$path]:-} now=''
  if [[ -e $place || -L $place ]]; then
    # A link that the job put in a directory's place is followed.
    [[ $new != d* || ! -d $place || (-L $place && $old == l*) ]] || return 0
    [[ $new == d* || $new != "$old" ]] || return 0
    now=$(describe_path "$place") || return
    [[ $now != "$new" ]] || return 0
  fi
  rm -rf --one-file-system "$dir/.laying" &&
    cp -a --reflink=auto "$snapshots/$overlay/home/sky_workdir/$path" "$dir/.laying" || return
  if [[ -n $now && ($now != "$old" || $now == d*) ]]; then
    mkdir -p "$kept/$(dirname -- "$path")" && mv -T "$place" "$kept/$path" || return
    set_aside=$((set_aside + 1))
  elif [[ -n $now && $new == d* ]]; then
    rm -f "$place"
  fi
  mv -fT "$dir/.laying" "$place" && whole=$path
}

# describe_path PATH: its kind, its mode, and where it leads or the hash of its contents.
describe_path() {
  local sum=''
  [[ -L $1 || ! -f $1 ]] || sum=$(sha1sum <"$1") || return
  find "$1" -maxdepth 0 -printf '%y %m %l' && echo "${sum%% *}"
}

# describe_tree LABEL DIRECTORY: sets known[LABEL/PATH] to the same for all below it, and `paths` to those, parents first.
describe_tree() {
  local about path sum files=() count=0
  paths=()
  can_list "$2" || return
  while IFS= read -rd '' about && IFS= read -rd '' path; do
    known[$1/$path]=$about
    paths+=("$path")
    [[ $about != f* ]] || files+=("$path")
  done < <(find "$2" -mindepth 1 -printf '%y %m %l\0%P\0')
  ((${#files[@]})) || return 0
  # A line starts with a backslash if the file's name is escaped in it.
  while read -r sum _; do
    path=${files[count++]}
    known[$1/$path]+=${sum#\\}
  done < <(cd "$2" && printf './%s\0' "${files[@]}" | xargs -0 sha1sum)
  ((count == ${#files[@]}))
}

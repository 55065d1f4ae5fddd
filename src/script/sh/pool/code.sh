# shellcheck shell=bash
# A part of dispatcher.sh: the code that a member finds in its directory.
#
# The worker makes a template once, and a member has a copy of that while it runs. The workdir's small files and
# directories are real in it, so that members cannot change each other's. The rest are links into the worker's copy.
# It needs `job`, `sent`, which is the workdir as it was launched, and for a member `dir`.

MOST_IN_DIRECTORY=32 MOST_COPIES=128 LARGEST_COPY=262144 MOST_COPIED_BYTES=4194304

# Sorts the paths of the worker's copy into `made`, `copied` and `linked`, the shallow ones first.
survey_code() {
  local at path paths inside size room=$MOST_COPIES bytes=$MOST_COPIED_BYTES
  code_dir=$PWD template=$job/template made=() copied=() linked=()
  shopt -s dotglob nullglob
  paths=(*)
  for ((at = 0; at < ${#paths[@]}; at++)); do
    path=${paths[at]}
    if [[ -L $path ]]; then
      linked+=("$path")
    elif [[ -d $path ]]; then
      inside=("$path"/*) size=${#inside[@]}
      if ((size == 0)) || { [[ -d $sent/$path ]] && ((size <= MOST_IN_DIRECTORY && size <= room)); }; then
        made+=("$path") paths+=("${inside[@]}") room=$((room - size))
      else
        linked+=("$path")
      fi
    # What `setup` has written may belong to a server that goes on writing it.
    elif [[ -f $path && -f $sent/$path && ! $path -nt $sent/$path && ${#copied[@]} -lt $MOST_COPIES ]] &&
      size=$(stat -c %s "./$path") && ((size <= LARGEST_COPY && size <= bytes)); then
      copied+=("$path") bytes=$((bytes - size))
    else
      linked+=("$path")
    fi
  done
  shopt -u dotglob nullglob
  has_code=${#paths[@]}
}

make_template() {
  local path at_top=()
  ((has_code)) || return 0
  rm -rf "$template" && mkdir -p "$template" "${made[@]/#/"$template"/}" || return
  for path in "${copied[@]}"; do cp -p "./$path" "$template/$path" || return; done
  for path in "${linked[@]}"; do
    if [[ $path == */* ]]; then ln -s "$code_dir/$path" "$template/$path" || return; else at_top+=("$code_dir/$path"); fi
  done
  ((${#at_top[@]} == 0)) || ln -s "${at_top[@]}" "$template"
}

# What the member has written in an earlier start stands.
lend_code() {
  local own=$dir/work path
  local -A replaced=()
  if ((turn + attempt + again == 0)) && [[ $lent_to != "$dir" ]]; then
    lent_to=$dir
    cp -RPp "$template/." "$own"
    return
  fi
  take_code_back
  find_replaced
  for path in "${made[@]}"; do [[ -n ${replaced[$path/]} ]] || mkdir -p "$own/$path" || return; done
  for path in "${copied[@]}" "${linked[@]}"; do
    [[ -z ${replaced[${path%/*}/]} ]] || continue
    [[ -L $own/$path || -L $template/$path || ! -f $own/$path ]] || ! is_cut_copy "$path" || rm -f "$own/$path"
    [[ -e $own/$path || -L $own/$path ]] || cp -RPp "$template/$path" "$own/$path" || return
  done
}

# A worker may be stopped while it copies.
is_cut_copy() { [[ $(head -c "$(stat -c %s "$own/$1")" "$template/$1" | cksum) == "$(cksum <"$own/$1")" ]]; }

# Notes in `replaced` each directory, with a slash, for which the member has put something else. A link may lead anywhere.
find_replaced() {
  local path
  for path in "${made[@]}"; do
    [[ -z ${replaced[${path%/*}/]} && ! -L $own/$path && (-d $own/$path || ! -e $own/$path) ]] || replaced[$path/]=1
  done
}

# Leaves only what the member has written.
take_code_back() {
  local own=$dir/work path unwanted=() directories=()
  local -A replaced=()
  find_replaced
  for path in "${linked[@]}"; do
    [[ -z ${replaced[${path%/*}/]} && -L $own/$path ]] || continue
    # One from an earlier worker leads into that one's copy.
    [[ ! $own/$path -ef $code_dir/$path && $(readlink "$own/$path") != */sky_workdir/"$path" ]] || unwanted+=("$own/$path")
  done
  for path in "${copied[@]}"; do
    [[ -z ${replaced[${path%/*}/]} && -f $own/$path && ! -L $own/$path && -f $template/$path ]] || continue
    [[ $own/$path -nt $template/$path || $own/$path -ot $template/$path ]] || unwanted+=("$own/$path")
  done
  for path in . "${made[@]}"; do
    [[ -z ${replaced[$path/]} ]] || continue
    [[ ! -d $own/$path/__pycache__ || -L $own/$path/__pycache__ ]] || unwanted+=("$own/$path/__pycache__")
    [[ $path == . ]] || directories=("$own/$path" "${directories[@]}")
  done
  ((${#unwanted[@]} == 0)) || rm -rf "${unwanted[@]}"
  ((${#directories[@]} == 0)) || rmdir "${directories[@]}" 2>/dev/null
}

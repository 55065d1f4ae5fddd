# shellcheck shell=bash
# The site's cache of images. Locks do not cross hosts, and a host remembers a name that it missed:
# so every file here has a fresh name, and is found by listing the directory.

# Makes `image` the path of a cached copy. If there can be none, the runtime imports by itself.
fetch_image() {
  [[ -n $image_cached ]] || return 0
  local stem claims=() watched='' since id
  stem=$image_cached.$(uname -m)
  id=$RANDOM$RANDOM$$
  can_import && (umask 077 && mkdir -p "${stem%/*}") || return 0
  until use_cached; do
    list_files claims "$stem".claim-*
    if ((${#claims[@]} == 0)); then
      claim=$stem.claim-$id part=$stem.part-$id
      : >"$claim-0" || return 0
      list_files claims "$stem".claim-*
      if ((${#claims[@]} == 1)); then
        use_cached || import_claimed
        set -- $?
        drop_claim
        return "$1"
      fi
      drop_claim
    elif [[ ${claims[*]} != "$watched" ]]; then
      [[ -n $watched ]] || "$on_progress" "waiting for another job to import the image"
      watched=${claims[*]} since=$SECONDS
    elif ((SECONDS - since > 40)); then
      # A live importer renames its claim every few seconds.
      rm -f "${claims[@]}" "$stem".part-*
    fi
    sleep "0.$((RANDOM % 8 + 2))"
  done
}

# list_files ARRAY PATH...: keeps the paths that are not a pattern without a match.
list_files() {
  [[ $2 != *'*'* ]] || set -- "$1"
  eval "$1"'=("${@:2}")'
}

use_cached() {
  local copies newest
  list_files copies "$stem".[0-9]*."$image_kind"
  ((${#copies[@]})) || return
  newest=${copies[-1]#"$stem".}
  [[ ${newest%%-*} -gt $image_after && -r ${copies[-1]} ]] || return
  image=${copies[-1]}
  touch -c "$image" 2>/dev/null || true
}

import_claimed() {
  local began copy tender status log=$run/import.log
  printf -v began '%(%s)T' -1
  copy=$stem.$((began > image_after ? began : image_after + 1))-$id.$image_kind
  : >"$log"
  tend_claim &
  tender=$!
  (umask 077 && import_image "$part") </dev/null >>"$log" 2>&1 &
  wait $!
  status=$?
  kill "$tender"
  rm -rf --one-file-system "$run/registry"
  if ((status == 0)) && mv "$part" "$copy"; then
    [[ -n $registry ]] || chmod +r "$copy"
    # An older copy that was chosen in the last hour may still be being unpacked.
    find "${stem%/*}" -maxdepth 1 -name "${stem##*/}.[0-9]*.$image_kind" -mmin +60 -delete 2>/dev/null
    image=$copy
    return 0
  fi
  tail -n 15 "$log" >&2
  # enroot may end without a word when its login is refused.
  if [[ $(tail -n 1 "$log") =~ (Authenticating with user|Using credentials) ]]; then
    echo "the registry refused the login (unauthorized)" | tee -a "$log" >&2
  fi
  # The registry would tell each node the same.
  ! grep -qiE ' 40[134]( |$)|unauthorized|denied: |(manifest|name)[ _]unknown' "$log"
}

# Shows other jobs that the import goes on, and the user how far it is.
tend_claim() {
  local beat=0 line told='' size
  while [[ -d $run ]] && kill -0 $$; do
    line=$(sed -nE 's/^(\[INFO\]|INFO:) +//p' "$log" | tail -n 1)
    size=$(stat -c %s "$part" 2>/dev/null)
    ((size >> 30 == 0)) || line+=" $((size >> 30)) GiB"
    line="importing the image${line:+: $line}"
    [[ $line == "$told" ]] || "$on_progress" "$line"
    told=$line
    sleep 1 &>/dev/null
    beat=$((beat + 1))
    ((beat % 5)) || mv "$claim-$((beat / 5 - 1))" "$claim-$((beat / 5))" 2>/dev/null || : >"$claim-$((beat / 5))"
  done
}

drop_claim() {
  [[ -z ${claim:-} ]] || rm -f "$claim"-* "$part"
  claim=
}

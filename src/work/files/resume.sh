# shellcheck shell=bash
# take_over KEY: moves what a cut upload left of a large file into `$stage`, and prints the key, its
# size and its SHA-1. `$busy` has the names of the uploads that are still going.
take_over() {
  local old name file=$stage/large/$1 size sum
  for old in "${stage%/*}"/*/large/"$1"; do
    name=${old%/large/*}
    [[ -f $old && " $busy " != *" ${name##*/} "* ]] || continue
    (umask 077 && mkdir -p "$stage/large") && mv "$old" "$old".res[t] "$stage/large" 2>/dev/null
    compgen -G "$name/large/*" >/dev/null || rm -rf --one-file-system "$name"
    break
  done
  [[ -f $file ]] && chmod u+rw "$file" || return 0
  [[ ! -f $file.rest ]] || { cat "$file.rest" >>"$file"; rm -f "$file.rest"; }
  size=$(stat -c %s "$file") && sum=$(head -c "$size" "$file" | sha1sum) && echo "$1 $size ${sum%% *}"
}

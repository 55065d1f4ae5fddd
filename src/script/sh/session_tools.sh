# shellcheck shell=bash
# copy_session_tools DIRECTORY: lends a container the node's own `session_tools`, with their libraries.
# Its worker needs bash, and its sessions also a terminal and an SFTP server.
copy_session_tools() {
  local program name files loader inside=/.towline/$SLURMD_NODENAME/door/tools/lib
  mkdir -p "$1/lib" || return
  for name in "${session_tools[@]}"; do
    program=$(PATH=$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh type -P "$name") || continue
    mapfile -t files < <(ldd "$program" 2>/dev/null | grep -o '/[^ ]* (' | cut -d' ' -f1)
    # Before glibc 2.34, looking a user up takes one more library.
    for loader in "${files[@]}"; do [[ $loader != */libc.so* ]] || files+=("${loader%/*}"/libnss_files.so.2); done
    cp --dereference --no-clobber "$program" "${files[@]}" "$1/lib" 2>/dev/null
    loader=$(printf '%s\n' "${files[@]}" | grep -m 1 -o 'ld[^/]*\.so[^/]*$')
    printf '#!/bin/sh\nexec %s "%s" "$@"\n' "${loader:+$inside/$loader --library-path $inside}" "$inside/$name" >"$1/$name"
    chmod +x "$1/$name"
  done
}

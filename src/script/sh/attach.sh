# shellcheck shell=bash
# serve_sessions NODE_INDEX: starts that node's session host, unless it runs.
serve_sessions() {
  local node=${nodes[$1]:-} door shell=bash IFS=$'\n'
  [[ -n $node ]] && ! kill -0 "${session_hosts[$1]:-}" 2>/dev/null || return 0
  door=$run/$node/door
  [[ -z ${TOW_CONTAINER:-} ]] || shell=$door/tools/bash
  [[ -z ${allocation:-} ]] || { mkdir -p ~/.towline/at && ln -sfn "$TOW_WORKDIR" ~/.towline/at/"$allocation"; } 2>/dev/null
  way_in "$node"
  # Pyxis may miss the container, as for a job.
  for _ in 1 2 3; do
    TOW_PHASE=session TOW_RANK=$1 TOW_IPS="${addresses[*]}" TOW_NODES=${#nodes[@]} TOW_GPUS=$gpus_per_node \
      TOW_PORT=$((20000 + SLURM_JOB_ID * 101 % 12007)) \
      srun "${step_options[@]}" --overlap --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$cpus" \
      --job-name=tow-sessions "${way[@]}" "$shell" "$hold/sessions.sh" "$door"
    (($? == 1)) || break
  done </dev/null &
  session_hosts[$1]=$!
}

# copy_session_tools DIRECTORY: lends a container the node's own bash, terminal and SFTP server, with their libraries.
# shellcheck disable=SC2317
copy_session_tools() {
  local program name files loader
  mkdir -p "$1/lib" || return
  for name in bash script sftp-server; do
    program=$(PATH=$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh type -P "$name") || continue
    mapfile -t files < <(ldd "$program" 2>/dev/null | grep -o '/[^ ]* (' | cut -d' ' -f1)
    # Before glibc 2.34, looking a user up takes one more library.
    for loader in "${files[@]}"; do [[ $loader != */libc.so* ]] || files+=("${loader%/*}"/libnss_files.so.2); done
    cp --dereference --no-clobber "$program" "${files[@]}" "$1/lib" 2>/dev/null
    loader=$(printf '%s\n' "${files[@]}" | grep -m 1 -o 'ld[^/]*\.so[^/]*$')
    printf '#!/bin/sh\nexec %s "%s" "$@"\n' "${loader:+\"$1/lib/$loader\" --library-path \"$1/lib\"}" "$1/lib/$name" >"$1/$name"
    chmod +x "$1/$name"
  done
}

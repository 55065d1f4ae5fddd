# shellcheck shell=bash
# With `node_workdirs`, each node but the first has $TOW_NODE_DIRS/INDEX in place of $dir, with a home and a workdir of its own.

# for_each_home COMMAND...: runs it with the `dir` of each node. Fails if any did.
for_each_home() {
  local index status=0
  "$@" || status=1
  [[ -n ${TOW_NODE_DIRS:-} ]] || return $status
  for ((index = 1; index < SLURM_JOB_NUM_NODES; index++)); do
    dir=$TOW_NODE_DIRS/$index TOW_PRIVATE_HOME=${TOW_PRIVATE_HOME:+$TOW_NODE_DIRS/$index/home} "$@" || status=1
  done
  return $status
}

# Gives a node that has no home yet a copy of the first one's. `sent` lists the files as they came, for a later upload.
copy_home() {
  [[ -n ${TOW_NODE_DIRS:-} && ! -d $dir/home ]] || return 0
  (umask 077 && mkdir -p "$dir/.fresh") && cp -a --reflink=auto "${TOW_NODE_DIRS%/*}/home" "$dir/.fresh" &&
    (cd "$dir/.fresh" && find home ! -type d -exec stat --printf '%s %Y %n\n' {} + >../sent) && mv "$dir/.fresh/home" "$dir" && rmdir "$dir/.fresh"
}

# What both runtimes do once the nodes are known. Hooks: `on_no_files`, and `on_storage` if the task mounts any.
prepare_files() {
  { "${on_storage:-:}" && for_each_home copy_home; } || "$on_no_files"
}

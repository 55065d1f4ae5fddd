# shellcheck shell=bash
# Tasks with no image. It gives what container.sh gives for those with one: `start_up`, `start_nodes`,
# `group_nodes`, `worker_command` and `wind_down`. Hook: `on_no_workers`.
start_up() {
  write_scripts
  # A sweep's jobs share one copy.
  export TOW_TOOLS=${launch:-$hold}/bin
  if command -v python3 >/dev/null; then
    export TOW_PYTHON=$dir/python
    [[ -z ${python_on_nodes:-} || -n $noexec ]] || use_own_disks
  fi
  find_nodes
  prepare_files
  for_each_home prepare_home
}

# What a task runs from shared storage. A purge may take it again.
refresh_host() {
  offer_tools
  for_each_home offer_templates
  [[ -z ${TOW_PYTHON:-} || -n ${TOW_PYTHON_IS_LOCAL:-} ]] || offer_python
}

# Each program is renamed into place whole, since a sweep's jobs may do this at once.
offer_tools() {
  local fresh=$TOW_TOOLS/.$SLURM_JOB_ID ray=$TOW_TOOLS/sky_templates/ray templates=({start,stop}_cluster) tools=(own-gpus salloc sbatch srun) uv=()
  # With no Python, there would be no way to get the real one.
  [[ -z ${TOW_PYTHON:-} ]] || uv=(uv uvx)
  has_programs "$ray" "${templates[@]}" && has_programs "$TOW_TOOLS" "${uv[@]}" "${tools[@]}" && return
  mkdir -p "$fresh" "$ray" && (
    cd "$fresh" && write_ray "${templates[@]}" && write_uv "${uv[@]}" && write_tools "${tools[@]}" && chmod +x ./* &&
      mv -f "${templates[@]}" "$ray" && mv -f "${uv[@]}" "${tools[@]}" "$TOW_TOOLS"
  ) && rmdir "$fresh"
}

# has_programs DIRECTORY NAME...
has_programs() {
  local name
  for name in "${@:2}"; do [[ -x $1/$name ]] || return; done
}

offer_templates() {
  local own=$TOW_PRIVATE_HOME/sky_templates
  [[ -z $TOW_PRIVATE_HOME || $own -ef $TOW_TOOLS/sky_templates || (-e $own && ! -L $own) ]] || ln -sfn "$TOW_TOOLS/sky_templates" "$own"
}

# The environment is either complete, or has the script that completes it. A purge may leave neither.
offer_python() {
  [[ -e $TOW_PYTHON/pyvenv.cfg || (-f $TOW_PYTHON/bin/python3 && ! -L $TOW_PYTHON/bin/python3) ]] || sh "$hold/python.sh"
}

# Packages go to each node's own disk and leave with the job, so that a sweep fills no quota.
use_own_disks() {
  # conda refuses to have both of its names for this.
  local envs=${CONDA_ENVS_PATH:-${CONDA_ENVS_DIRS:-}}
  unset CONDA_ENVS_DIRS
  export TOW_PYTHON=$run/python TOW_PYTHON_IS_LOCAL=1 CONDA_ENVS_PATH=$run/conda${envs:+:$envs}
}

# Only tasks need the tools, so those are made while Slurm starts the workers.
start_nodes() {
  refresh_host &
  local offering=$!
  start_workers || "$on_no_workers"
  wait "$offering"
}

group_nodes() { all_in_one_group; }

worker_command() { command=(bash); }

wind_down() {
  for_each_home remove_logins
  drop_links "$hold"
}

# shellcheck shell=bash
start_up() {
  find_nodes
  prepare_home
  # A sweep's jobs share one copy.
  export TOW_TOOLS=${launch:-$hold}/bin
  offer_tools
  command -v python3 >/dev/null || return 0
  export TOW_PYTHON=$dir/python
  [[ -z ${python_on_nodes:-} || -n $noexec ]] || use_own_disks
  offer_python
}

# What a purge may have taken.
# shellcheck disable=SC2317
refresh_host() {
  offer_tools
  [[ -z ${TOW_PYTHON:-} ]] || offer_python
}

offer_tools() {
  local name fresh=$TOW_TOOLS/.$SLURM_JOB_ID
  [[ ! -x $TOW_TOOLS/srun || ! -x $TOW_TOOLS/sbatch ]] || return 0
  mkdir -p "$TOW_TOOLS" && write_tools "$fresh" && chmod +x "$fresh" && mv -f "$fresh" "$TOW_TOOLS/own-gpus" || return
  for name in salloc sbatch srun; do [[ -L $TOW_TOOLS/$name ]] || ln -s own-gpus "$TOW_TOOLS/$name" 2>/dev/null; done
}

# The environment is either complete, or has the script that completes it. A purge may leave neither.
offer_python() {
  [[ -e $TOW_PYTHON/pyvenv.cfg || (-f $TOW_PYTHON/bin/python3 && ! -L $TOW_PYTHON/bin/python3) ]] && return
  mkdir -p "$TOW_PYTHON/bin" && rm -f "$TOW_PYTHON"/bin/python{,3} &&
    tee "$TOW_PYTHON"/bin/{python,python3,pip} <"$hold/python.sh" >"$TOW_PYTHON/bin/pip3" &&
    chmod +x "$TOW_PYTHON"/bin/*
}

# Packages go to each node's own disk and leave with the job, so that a sweep fills no quota.
use_own_disks() {
  local others=$((${#nodes[@]} - 1))
  # conda refuses to have both of its names for this.
  local envs=${CONDA_ENVS_PATH:-${CONDA_ENVS_DIRS:-}}
  unset CONDA_ENVS_DIRS
  export TOW_PYTHON=$run/python TOW_PYTHON_IS_LOCAL=1 CONDA_ENVS_PATH=$run/conda${envs:+:$envs}
  ((others)) && offer_python && mkfifo "$run/sweep" "$run/stewards" || return 0
  find_patience
  # shellcheck disable=SC2016
  srun "${step_options[@]}" --overlap --nodes="$others" --ntasks="$others" --exclude="${nodes[0]}" --cpus-per-task=1 \
    --job-name=tow-steward bash -c "$(declare -f offer_python outlast_signals await_sweep is_ending; declare -p run hold self patience)"'
      outlast_signals; (umask 077 && mkdir -p "$run") && [[ -O $run ]] && offer_python; echo
      await_sweep; rm -rf --one-file-system "$run"' \
    <>"$run/sweep" >"$run/stewards" &
  steward=$!
  head -n "$others" "$run/stewards" >/dev/null
}

way_in() { way=(); }

# shellcheck disable=SC2317
wind_down() {
  remove_logins
  [[ -n ${steward:-} ]] || return 0
  echo sweep 1<>"$run/sweep"
  wait "$steward"
}

# shellcheck shell=sh
# What a task's script finds when it starts.
# A session has the user's own home, and a shell that reads its own start-up files.
if [ "$TOW_PHASE" = session ]; then
  TOW_PRIVATE_HOME=
else
  # On a node that Slurm has given up, the report may never arrive, and the job must not run again for that.
  [ -n "${TOW_LAUNCH:-}" ] || true 2>/dev/null >>"$TOW_JOB/began" || :
  echo "started ${TOW_JOB##*/} $TOW_RANK $$ ${TOW_FRONT:-}" >&3
fi
exec 3>&-
unset TOW_FRONT
# A trap makes the shell wait for its command, which may be saving a checkpoint.
trap 'exit 143' TERM
if [ "$TOW_PHASE" != session ]; then
  trap 'exit 129' HUP
  trap 'exit 130' INT
  trap 'exit 131' QUIT
  trap 'exit 134' ABRT
  # These are for a program that handles them. They neither end the script nor cut its `wait` short.
  # shellcheck disable=SC2086
  trap 'tow_woken=1' $TOW_WARNINGS
  # bash can miss the end of a child that comes with a signal. It then lists it as running, and would wait for ever.
  # shellcheck disable=SC2016
  [ -z "${BASH:-}" ] || eval 'wait() {
    local tow_code tow_pid
    while tow_woken= tow_code=0; builtin wait "$@" || tow_code=$?; [[ -n $tow_woken && $tow_code -gt 128 ]]; do
      for tow_pid; do kill -0 "$tow_pid" 2>/dev/null || [[ " $(jobs -pr) " != *[[:space:]]$tow_pid[[:space:]]* ]] || break 2; done
    done
    return $tow_code
  }'
fi

[ -z "${TOW_CONTAINER:-}" ] || tow_leave_host
tow_leave_step
tow_leave_login_node

if [ -n "${TOW_CONTAINER:-}" ]; then
  export HOME=/root USER=root LOGNAME=root
  TOW_WORKDIR=/root/sky_workdir
  SHELL=$(command -v bash || command -v sh)
  [ "${SHELL#/}" != "$SHELL" ] || SHELL=/bin/sh
  export SHELL
  # Pyxis numbers a PyTorch image's tasks by the workers' step, which is not the job's own layout.
  [ -z "${PYTORCH_VERSION:-}" ] || unset RANK LOCAL_RANK WORLD_SIZE
else
  export HOME="${TOW_PRIVATE_HOME:-$HOME}"
  export PATH="$TOW_TOOLS:$PATH:$HOME/.local/bin" SHELL="${SHELL:-/bin/bash}"
  [ -z "$TOW_PRIVATE_HOME" ] || [ -z "${XDG_CONFIG_HOME:-}" ] || XDG_CONFIG_HOME=$HOME/.config
  # conda activates its base for every login, which is no wish to have packages installed there.
  if [ -n "${TOW_PYTHON:-}" ] && [ -z "${VIRTUAL_ENV:-}" ] && { [ -z "${CONDA_PREFIX:-}" ] || [ "${CONDA_DEFAULT_ENV:-}" = base ]; }; then
    export VIRTUAL_ENV="$TOW_PYTHON" PATH="$TOW_TOOLS:$TOW_PYTHON/bin:${PATH#"$TOW_TOOLS:"}"
    # Another environment must go to the front of PATH, while the base stays behind ours. mamba
    # cannot be told to stack them, and so is told that none is active.
    if [ -n "${CONDA_PREFIX:-}" ]; then
      if [ -z "${MAMBA_EXE:-}" ]; then export CONDA_AUTO_STACK="${CONDA_SHLVL:-1}"; else CONDA_SHLVL=0; fi
    fi
  fi
fi
[ "$HOME" = "${TOW_REAL_HOME:-}" ] || [ ! -f "$HOME/.config/huggingface/token" ] || export HF_TOKEN_PATH="$HOME/.config/huggingface/token"
export SLURM_SUBMIT_DIR="$TOW_WORKDIR"
# pdb reads ~/.pdbrc whatever a script does to PYTHONPATH. A managed job has no such file, so it never waits.
if [ -e "$TOW_HOLD/breakpoint.py" ]; then
  export TOW_PDB="$TOW_HOLD/breakpoint.py"
  [ -z "${TOW_CONTAINER:-}$TOW_PRIVATE_HOME" ] || [ -e ~/.pdbrc ] ||
    echo '!exec(open(__import__("os").getenv("TOW_PDB", "/dev/null")).read(), {})' 2>/dev/null >~/.pdbrc || :
fi

# Most of a .bashrc runs only in an interactive shell, where `set -u` would not stop a script.
# So such a shell reads it, and this one takes over the result.
# shellcheck disable=SC2016
[ -z "${BASH:-}" ] || [ "$TOW_PHASE" = session ] || eval '
  shopt -s expand_aliases
  if [ -s ~/.bashrc ] && mapfile -n 2 tow_rc <~/.bashrc && [[ ${#tow_rc[@]} == 2 || $tow_rc != *TOW_ENTERING* ]]; then
    unset tow_rc
    IFS= read -r -d "" tow_rc < <(TOW_ENTERING=1 bash -ic "{ unset TOW_ENTERING; export -p; alias -p; declare -f; printf \\\\0; } >&9" 9>&1 &>/dev/null)
    shopt -s extglob; eval "$tow_rc" 2>/dev/null; shopt -u extglob
  fi
  unset tow_rc
  # These are functions, which a profile does not export.
  if [[ -n ${CONDA_EXE:-} ]] || type -P conda >/dev/null && ! { declare -F conda || alias conda; } &>/dev/null; then
    conda() {
      unset -f conda
      local tow_hook=${CONDA_EXE:+${CONDA_EXE%/*/*}/etc/profile.d/conda.sh}
      if [[ -f $tow_hook ]]; then . "$tow_hook"; else eval "$("${CONDA_EXE:-conda}" shell.bash hook)"; fi
      conda "$@"
    }
  fi
  if [[ ${MAMBA_EXE:-} =~ /((micro)?mamba)$ ]] && tow_name=${BASH_REMATCH[1]} && ! declare -F "$tow_name" >/dev/null; then
    eval "$tow_name() { unset -f $tow_name; eval \"\$(\"\$MAMBA_EXE\" shell hook --shell bash)\"; $tow_name \"\$@\"; }"
  fi'
tow_restore_variables
# bash reads this file before any script. The options that it sets must wait for the task's.
tow_more_options=
# shellcheck disable=SC2016
[ -z "${BASH:-}" ] || [ "$TOW_PHASE" = session ] || [ ! -f "${BASH_ENV:-}" ] || eval '
  . "$BASH_ENV"
  tow_more_options=${SHELLOPTS//:/ }
  set +euCf +o pipefail'
cd "$TOW_WORKDIR" 2>/dev/null || { mkdir -p "$TOW_WORKDIR" && cd "$TOW_WORKDIR"; } || exit
[ "$TOW_PHASE" != session ] || cd || exit
unset OLDPWD

export PYTHONUNBUFFERED=1 SKYPILOT_NUM_NODES="$TOW_NODES"
if [ "$TOW_PHASE" = setup ]; then
  export SKYPILOT_SETUP_NODE_RANK="$TOW_RANK" SKYPILOT_SETUP_NODE_IPS="$TOW_IPS"
  export SKYPILOT_SETUP_NUM_GPUS_PER_NODE="$TOW_GPUS"
else
  export SKYPILOT_NODE_RANK="$TOW_RANK" SKYPILOT_NODE_IPS="$TOW_IPS"
  export SKYPILOT_NUM_GPUS_PER_NODE="$TOW_GPUS" SKYPILOT_INTERNAL_JOB_ID="${TOW_JOB##*/}"
  export NODE_RANK="$TOW_RANK" MASTER_ADDR="${TOW_IPS%%[[:space:]]*}" MASTER_PORT="$TOW_PORT"
fi
# tow_notice PATH...: makes this node see files that were just sent or changed, whatever it has cached.
# Opening the directory does that on NFS. On FUSE a link does, and one to `/` always fails.
# Those two are all that busybox has, whose stat takes no --cached.
tow_notice() {
  for tow_path; do
    true <"${tow_path%/*}"
    link / "$tow_path"
  done 2>/dev/null
  stat --cached=never "$@" >/dev/null 2>&1
}

# -p keeps the profile's functions and options out of it.
tow_mount() { env -u TMOUT -u POSIXLY_CORRECT LC_ALL=C bash -p "$TOW_HOLD/mounts.sh" "$@"; }
if [ -n "${TOW_LAUNCH:-}" ]; then
  # A retry adds to this file, and this node's cache may hide that.
  tow_notice "$TOW_LAUNCH/members.sh" || :
elif [ "$TOW_PHASE" = run ] && [ -d "$TOW_HOLD/unplaced-${SLURMD_NODENAME:-}" ]; then
  for tow_file in "$TOW_HOLD/unplaced-$SLURMD_NODENAME"/*; do
    [ ! -L "$tow_file" ] || tow_mount "$tow_file" || :
  done
fi

# tow_place SOURCE DESTINATION: shows a file mount at a path that only this node has.
tow_place() {
  [ "$TOW_PHASE" = setup ] || return 0
  if [ -z "${TOW_CONTAINER:-}" ]; then
    tow_mount "$1" "$2"
  elif [ "$(readlink -f "$2")" = "$(readlink -f "$1")" ]; then
    return 0
  elif [ ! -e "$2" ] || case $(readlink "$2") in */.towline/*) ;; *) false ;; esac then
    mkdir -p "${2%/*}/" && ln -sfn "$1" "$2"
  elif [ -d "$1" ]; then
    cp -Rf "$1/." "$2"
  else
    cp -f "$1" "$2"
  fi || exit
}

# tow_link TARGET DESTINATION inside|outside: shows a store or a bucket on the host, in the job's own home or outside it.
# shellcheck disable=SC3013
tow_link() { [ "$2" -ef "$1" ] || tow_mount "$@" || exit; }

# shellcheck source=/dev/null
. "$TOW_JOB/env.sh"
# After a requeue, the host needs only its links again.
[ -z "${TOW_AGAIN:-}" ] || [ -n "${TOW_CONTAINER:-}" ] || exit 0

# Downloads outlast a container, unless the image or the task has a place for them.
if [ -n "${TOW_CACHE:-}" ] && [ -z "${XDG_CACHE_HOME:-}" ]; then
  export HF_HOME="${HF_HOME:-$TOW_CACHE/huggingface}" TORCH_HOME="${TORCH_HOME:-$TOW_CACHE/torch}"
  export PIP_CACHE_DIR="${PIP_CACHE_DIR:-$TOW_CACHE/pip}"
fi
tow_restore_shell

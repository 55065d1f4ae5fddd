# shellcheck shell=sh disable=SC2153
# The first part of enter.sh: functions that make a step's variables into a batch script's, as they
# would be on this node.

# An srun in the script is a new step, not a copy of this one.
tow_leave_step() {
  [ -z "${SLURM_STEP_GPUS:-}" ] || export SLURM_JOB_GPUS="$SLURM_STEP_GPUS"
  unset SLURM_TRES_PER_TASK SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_DISTRIBUTION \
    SLURM_SRUN_COMM_HOST SLURM_SRUN_COMM_PORT SLURM_LAUNCH_NODE_IPADDR SLURM_STEPID SLURM_UNBUFFEREDIO \
    SLURM_EXPORT_ENV SLURM_OPEN_MODE SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0 SLURM_MPI_TYPE SLURM_UMASK SLURM_DEBUG SRUN_DEBUG SRUN_CPUS_PER_TASK
  unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU
  [ -z "${TOW_KEPT_SLURM_JOB_NAME:-}" ] || unset SLURM_JOB_NAME
  if [ -n "${BASH:-}" ]; then
    eval 'unset ${!SLURM_STEP_@} ${!SLURM_CPU_BIND@} ${!SLURM_MEM_BIND@}'
  else
    # shellcheck disable=SC2046
    unset tow_none $(env | sed -nE 's/^(SLURM_(STEP_|CPU_BIND|MEM_BIND)[A-Z_]*)=.*/\1/p' 2>/dev/null)
  fi
  tow_nodes=$TOW_ALL_NODES tow_count=$TOW_ALL_COUNT
  if [ -n "${TOW_SHARE:-}" ] && [ -n "${TOW_TOOLS:-}" ]; then
    tow_nodes=$TOW_OWN_NODES tow_count=$TOW_NODES
    export SLURM_TASK_PROLOG="$TOW_TOOLS/own-gpus" SLURM_TASKS_PER_NODE="1(x$tow_count)"
    unset TOW_KEPT_SLURM_NTASKS TOW_KEPT_SLURM_NPROCS
  fi
  export SLURM_NODELIST="$tow_nodes" SLURM_JOB_NODELIST="$tow_nodes" SLURM_NNODES="$tow_count" SLURM_JOB_NUM_NODES="$tow_count"
  export SLURM_OVERLAP=1 SLURM_PROCID="$TOW_RANK" SLURM_NODEID="$TOW_RANK" SLURM_GTIDS="$TOW_RANK" SLURM_LOCALID=0
}

# Drops what was true only of the login node.
tow_leave_login_node() {
  unset SSH_CLIENT SSH_CONNECTION SSH_TTY SSH_AUTH_SOCK SSH_AGENT_PID DISPLAY XAUTHORITY DBUS_SESSION_BUS_ADDRESS TMUX TMUX_PANE STY \
    XDG_SESSION_ID XDG_SESSION_TYPE XDG_SESSION_CLASS GPG_TTY GPG_AGENT_INFO VSCODE_IPC_HOOK_CLI HIP_VISIBLE_DEVICES
  for tow_name in TMPDIR TMP TEMP XDG_RUNTIME_DIR KRB5CCNAME X509_USER_PROXY; do
    eval "tow_value=\${$tow_name:-}"
    tow_value=${tow_value#FILE:}
    case $tow_value in /*:*) ;; /*) [ -e "$tow_value" ] || unset "$tow_name" ;; esac
  done
  # shellcheck disable=SC3028
  { [ -n "${BASH:-}" ] && [ -z "${TOW_CONTAINER:-}" ]; } || HOSTNAME=$(uname -n 2>/dev/null)
  export HOSTNAME
  [ -z "${HOST:-}" ] || HOST=$HOSTNAME
}

# Drops what came from the host, was not replaced by the image, and is not in the container.
tow_leave_host() {
  for tow_name in $TOW_HOST; do
    eval "tow_value=\${$tow_name:-} tow_host=\$TOW_HOST_$tow_name tow_needs=\$TOW_NEEDS_$tow_name"
    unset "TOW_HOST_$tow_name" "TOW_NEEDS_$tow_name"
    [ "$tow_value" = "$tow_host" ] || continue
    if [ "$tow_needs" = : ]; then
      tow_host=$tow_host: tow_value=
      while [ -n "$tow_host" ]; do
        [ ! -e "${tow_host%%:*}" ] || tow_value=${tow_value:+$tow_value:}${tow_host%%:*}
        tow_host=${tow_host#*:}
      done
      if [ -n "$tow_value" ]; then export "$tow_name=$tow_value"; else unset "$tow_name"; fi
    elif [ "$tow_name" = PATH ]; then
      PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    elif [ ! -e "$tow_needs" ]; then
      unset "$tow_name"
    fi
  done
  unset TOW_HOST
}

# Gives back the variables that were set aside, unless something has set them since.
tow_restore_variables() {
  tow_options='' tow_shopts=
  for tow_name in ${TOW_KEPT:-}; do
    eval "tow_value=\${TOW_KEPT_$tow_name:-} tow_state=\${TOW_KEPT_$tow_name+kept}\${$tow_name+set}"
    unset "TOW_KEPT_$tow_name"
    case $tow_name:$tow_state in
      SHELLOPTS:kept*) tow_options=$tow_value ;;
      BASHOPTS:kept*) tow_shopts=$tow_value ;;
      # bash would complain of a locale that the node lacks.
      *:kept) { export "$tow_name=$tow_value"; } 2>/dev/null ;;
    esac
  done
  unset TOW_KEPT
}

# The rest of the profile. It comes last, since it would change how enter.sh itself works.
tow_restore_shell() {
  [ -z "${TOW_UMASK:-}" ] || umask "$TOW_UMASK"
  for tow_value in ${TOW_LIMITS:-}; do
    # Other shells count a file's size in half the unit, and dash has its own letter for processes.
    [ -n "${BASH:-}" ] || [ "${tow_value%=*}" != f ] || tow_value=f=$((${tow_value#*=} * 2))
    # shellcheck disable=SC3045
    ulimit -S "-${tow_value%=*}" "${tow_value#*=}" || { [ "${tow_value%=*}" != u ] || ulimit -S -p "${tow_value#*=}"; }
  done 2>/dev/null
  unset TOW_UMASK TOW_LIMITS
  # shellcheck disable=SC2016
  [ -z "${BASH:-}" ] || eval '
    shopt -s extglob
    for tow_name in ${!TOW_FUNCTION_@}; do
      builtin eval "${!tow_name}" && builtin export -f "${!tow_name%% *}"
      builtin unset "$tow_name"
    done 2>/dev/null
    shopt -u extglob
    [[ -z $tow_shopts ]] || { shopt -s ${tow_shopts//:/ } 2>/dev/null; export BASHOPTS; }
    [[ -z $tow_options ]] || export SHELLOPTS
    for tow_name in ${tow_options//:/ } $tow_more_options; do
      case $tow_name in monitor | history | histexpand | emacs | vi) ;; *) set -o "$tow_name" ;; esac
    done'
}

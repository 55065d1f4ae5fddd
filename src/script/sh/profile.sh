# shellcheck shell=bash
# Keeps the user's profile from changing how Towline's scripts behave. What could is set aside:
# a variable as TOW_KEPT_NAME, listed in TOW_KEPT, and a function as TOW_FUNCTION_N. A task gets them back.
set +euCfvxa +o pipefail +o posix
shopt -u nullglob failglob dotglob nocaseglob nocasematch xpg_echo
export -n SHELLOPTS BASHOPTS

set_aside() {
  export "TOW_KEPT_$1=$2"
  [[ "${TOW_KEPT:-} " == *" $1 "* ]] || export TOW_KEPT="${TOW_KEPT:-} $1"
}

# take_variables [in-job]: takes on the NAME=VALUE records on stdin, each ended by a NUL, up to an
# empty one. In a job they are this shell's own already, and those of Slurm describe the job.
take_variables() {
  local tow_entry tow_name tow_count=0
  while IFS= read -r -d '' tow_entry && [[ -n $tow_entry ]]; do
    tow_name=${tow_entry%%=*}
    case $tow_name in
      BASH_FUNC_*)
        tow_name=${tow_name#BASH_FUNC_} && tow_name=${tow_name%??}
        export "TOW_FUNCTION_${1:+0}$((tow_count++))=$tow_name ${tow_entry#*=}"
        [[ -z ${1:-} ]] || unset -f "$tow_name"
        continue
        ;;
      *[!A-Za-z0-9_]* | [0-9]* | _ | PWD | OLDPWD | SHLVL | UID | EUID | PPID) continue ;;
    esac
    if is_hazard "$tow_name" && [[ -z ${1:-} || $tow_name != SLURM_* ]]; then
      set_aside "$tow_name" "${tow_entry#*=}"
      [[ -z ${1:-} ]] || unset "$tow_name" 2>/dev/null
    elif [[ -z ${1:-} ]]; then
      export "${tow_entry?}"
    fi
  done
}

is_hazard() {
  case $1 in
    *_proxy | SBATCH_ACCOUNT | SBATCH_QOS | SBATCH_RESERVATION | SBATCH_WCKEY) return 1 ;;
    SLURM_CONF* | SLURM_JWT | SLURM_MPI_TYPE | SLURM_ROOT | SLURM_HOME | SLURM_*DIR | SLURM_*PATH) return 1 ;;
    # These change what Slurm's commands print, or ask for something that the task did not.
    SINFO_* | SQUEUE_* | SCANCEL_* | SCONTROL_* | SACCT_* | SRUN_* | SBATCH_* | SLURM_* | PYXIS_CONTAINER_*) ;;
    TMOUT | ENV | BASH_* | SHELLOPTS | BASHOPTS | POSIXLY_CORRECT | IFS | CDPATH | GLOBIGNORE | EXECIGNORE | FUNCNEST) ;;
    LANG | LANGUAGE | LC_* | TAR_OPTIONS | GZIP | GREP_OPTIONS | QUOTING_STYLE | *BLOCK_SIZE | GIT_DIR | GIT_WORK_TREE) ;;
    # The scripts' own variables have such names.
    *) [[ $1 == "${1,,}" ]] ;;
  esac
}

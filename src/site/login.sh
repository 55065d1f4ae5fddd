# shellcheck shell=bash
# Takes on a login shell's variables. The profile runs in a shell of its own, so that it cannot
# print into our answers, read our input or exec another shell.
IFS= read -r -d '' tow_profile < <(bash -lc '{ export -p; export -pf; printf "\0"; } >&9' 9>&1 &>/dev/null </dev/null)
eval "$tow_profile" 2>/dev/null

# Slurm may be put on PATH by another shell's profile, or only for interactive use.
for tow_flags in -l '-l -i'; do
  command -v sbatch >/dev/null && break
  # shellcheck disable=SC2086
  while IFS= read -r tow_line; do
    case $tow_line in
      PATH=*) PATH=$PATH:${tow_line#*=} ;;
      SLURM_CONF*=* | LD_LIBRARY_PATH=*) export "${tow_line?}" ;;
    esac
  done < <(echo 'echo; /usr/bin/env; exit' | timeout -s KILL 10 "${SHELL:-bash}" $tow_flags 2>/dev/null)
done

# These change what Slurm's commands print, or ask for something that the task did not.
for tow_name in ${!SINFO_@} ${!SQUEUE_@} ${!SCANCEL_@} ${!SCONTROL_@} ${!SRUN_@} ${!SBATCH_@} ${!SLURM_@} ${!PYXIS_CONTAINER_@}; do
  case $tow_name in
    SBATCH_ACCOUNT | SBATCH_QOS | SBATCH_RESERVATION | SBATCH_WCKEY) ;;
    SLURM_CONF* | SLURM_JWT | SLURM_MPI_TYPE | SLURM_ROOT | SLURM_HOME | SLURM_*DIR | SLURM_*PATH) ;;
    *) unset "$tow_name" ;;
  esac
done

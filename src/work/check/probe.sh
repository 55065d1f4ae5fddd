# shellcheck shell=bash
# probe BASE [HOME]: what `tow check` needs to know of a login node, as lines of KEY VALUE.
probe() {
  local base=$1 home name path trial
  echo "user $(id -un)"
  # sshd goes by the account's home, whatever a profile does to $HOME.
  home=${2:-$(getent passwd "$UID" | cut -d: -f6)}
  echo "home ${home:=$HOME}"
  [[ $HOME -ef $home || $HOME == "$home" ]] || echo "moved $HOME"
  [[ -n $tow_interactive ]] || echo "profile plain"
  echo "enroot $(enroot version 2>/dev/null)"
  case $(srun --help 2>&1) in *--container-env*) ;; *--container-image*) echo "pyxis old" ;; esac
  echo "apptainer $({ apptainer --version || singularity --version; } 2>/dev/null)"
  for name in sbatch squeue sinfo scontrol scancel srun tar gzip xargs; do
    command -v "$name" >/dev/null || echo "missing $name"
  done
  echo "slurm $(sinfo --version 2>/dev/null)"
  for path in "$home" "$home/.ssh" "$home/.ssh/authorized_keys"; do
    stat --dereference -c 'mode %U %a %n' "$path" 2>/dev/null
  done
  # Nothing is made here: the nearest directory that exists stands for one that does not yet.
  until [[ -e $base ]]; do base=$(dirname "$base"); done
  stat --file-system -c 'disk %T %a %S' "$base"
  if trial=$(mktemp "$base/.towline-check.XXXXXX" 2>&1); then rm "$trial"; else echo "unwritable ${trial##*: }"; fi
}

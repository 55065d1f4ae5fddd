# shellcheck shell=bash
# submit RECEIPT SBATCH_ARGUMENT...: with its queue full, sbatch would sleep and retry for minutes.
submit() {
  local answer line own
  answer=$(
    own=$BASHPID
    exec 2> >(while IFS= read -r line; do
      echo "$line" >&2
      [[ $line != *'sleeping and retrying'* ]] || kill "$own"
    done)
    # Slurm passes on those of the profile's limits that the site lets it.
    for line in $tow_limits; do ulimit -S "-${line%=*}" "${line#*=}" 2>/dev/null; done
    exec sbatch --parsable --open-mode=append "${@:2}"
  ) || return
  echo "$answer" >"$1"
  echo "$answer"
}

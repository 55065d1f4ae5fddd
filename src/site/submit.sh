# shellcheck shell=bash
# submit RECEIPT SBATCH_ARGUMENT...: with its queue full, sbatch would sleep and retry for minutes.
# With `as_typed` set to shell text, that runs just before, and the job gets no option of ours.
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
    [[ -n ${as_typed:-} ]] || exec sbatch --parsable --open-mode=append "${@:2}"
    unset answer line own
    eval "unset as_typed; $as_typed"
    exec sbatch --parsable "${@:2}"
  ) || return
  echo "$answer" >"$1"
  echo "$answer"
}

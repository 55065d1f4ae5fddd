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
    exec sbatch --parsable --open-mode=append "${@:2}"
  ) || return
  echo "$answer" >"$1"
  echo "$answer"
}

# shellcheck shell=bash
# claim_attempts DIRECTORY OWNER MINUTES MEMBER.TASK.ATTEMPT...: prints a line for each, with the attempt that
# OWNER has got, or `-`. Another's claim is passed over once it is MINUTES old. Safe to repeat.
#
# A claim is an empty file of that name, and a second with `.OWNER` added. Contents could be lost to a full quota.
claim_attempts() {
  local owner=$2 name attempt lost=''
  umask 077 && mkdir -p "$1" && cd "$1" && touch -d "$3 minutes ago" .expired || return
  # The file server then lets only one create each file.
  set -o noclobber
  for name in "${@:4}"; do
    attempt=${name##*.} name=${name%.*}
    # A pipeline's tasks wait for each other in Slurm, so one computer must submit them all.
    [[ ${name%.*} != "$lost" ]] || { echo - && continue; }
    until [[ -e $name.$attempt.$owner ]]; do
      if true 2>/dev/null >"$name.$attempt"; then
        true >"$name.$attempt.$owner" || { rm "$name.$attempt"; return 1; }
      elif [[ ! -e $name.$attempt ]]; then
        return 1
      elif [[ $name.$attempt -ot .expired ]]; then
        attempt=$((attempt + 1))
      else
        attempt=- lost=${name%.*}
        break
      fi
    done
    echo "$attempt"
  done
}

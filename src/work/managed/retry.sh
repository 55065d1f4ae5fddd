# shellcheck shell=bash
# Gets a launch's `states` ready for another attempt. Runs in the launch's directory.

# forget_states MEMBER.TASK...
forget_states() {
  local key file rest
  local -A chosen=()
  for key; do chosen[$key]=1; done
  for file in states/{,more/*/}*.*.*; do
    key=${file##*/} && rest=${key#*.}
    [[ -z ${chosen[${key%%.*}.${rest%%.*}]:-} ]] || printf '%s\0' "$file"
  done | xargs -0r rm -f
}

# restore_successes MEMBER.TASK.ATTEMPT...: a pipeline's next task looks for the state of the one
# before it, which a purge may have taken.
restore_successes() {
  local key now
  printf -v now '%(%s)T' -1
  for key; do
    compgen -G "states/$key.*.SUCCEEDED.*" >/dev/null || : >"states/$key.999999.SUCCEEDED.0.0.0.0.0.$now.0.exit" || return
  done
}

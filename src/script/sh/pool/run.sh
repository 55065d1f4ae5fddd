# shellcheck shell=sh disable=SC3028,SC2086
# The `run` of a pool's worker. It hands what enter.sh has prepared to the dispatcher, which gives it to each member:
# the variables through a pipe, since some are secrets, and the rest of this shell's state in two files.
tow_options=${SHELLOPTS:-} tow_shopts=${BASHOPTS:-}
set +euCfxva
# shellcheck disable=SC2016
{
  # In one line, since every member reads this.
  trap - $TOW_WARNINGS && trap && trap 'tow_woken=1' $TOW_WARNINGS && echo "trap 'tow_woken=1' $TOW_WARNINGS"
  [ -z "${BASH:-}" ] || eval '
    for tow_name in ${tow_options//:/ }; do [[ $tow_name =~ ^(braceexpand|hashall|interactive) ]] || echo "set -o $tow_name"; done'
} >"$TOW_JOB/options.sh" || exit
# shellcheck disable=SC2016
[ -z "${BASH:-}" ] || eval '
  unset -f $(compgen -A function tow_)
  echo "shopt -s extglob"; declare -f; alias -p; echo "shopt -u extglob"
  echo "shopt -s ${tow_shopts//:/ } 2>/dev/null"
  for tow_name in SHELLOPTS BASHOPTS; do
    [[ $(declare -p $tow_name) != "declare -rx"* ]] || echo "export $tow_name"
    export -n $tow_name
  done' >"$TOW_JOB/functions.sh" || exit
: >>"$TOW_JOB/functions.sh"
tow_shell=$(command -v bash) || tow_shell=$(command -v sh)
tow_bash=$(command -v bash) || tow_bash=/.towline/$SLURMD_NODENAME/door/tools/bash
export -p | env -i PATH="$PATH" LC_ALL=C "$tow_bash" "$TOW_HOLD/dispatcher.sh" "$TOW_JOB" "$tow_shell" "$tow_bash"

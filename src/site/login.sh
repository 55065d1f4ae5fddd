# shellcheck shell=bash
# Takes on the variables of an interactive login, from which the user would run sbatch. The profile
# runs in a shell of its own, so that it cannot print into our answers or read our input.

clear_variables() {
  local tow_name
  for tow_name in $(compgen -e); do
    if [[ $tow_name == PWD ]]; then export -n PWD; else unset "$tow_name"; fi
  done 2>/dev/null
}

# login_report SECONDS SHELL_COMMAND...: a NUL and the umask, soft limits and variables that the
# shell has after its start-up files. The command is on its stdin too, in case those exec another shell.
login_report() (
  # shellcheck disable=SC2016
  tow_ask='printf "\000"; umask; for x in c d f l m n s t u v; do printf "$x=%s " $(ulimit -S$x); done; printf "\000"'
  # Ending with exec keeps the shell from running its logout file. A login bash passes on no
  # descriptor below 20, and other shells can name a higher one only by its path.
  tow_report=" $BASH -p -c '$tow_ask' >>/dev/fd/20; exec /usr/bin/env -0 TOW_READ=1 >>/dev/fd/20"
  tow_limiter=$(PATH=$PATH:/usr/bin:/bin type -P timeout)
  # shellcheck disable=SC2030
  [[ -z $tow_idle_limit ]] || export TMOUT=$tow_idle_limit
  # Some profiles end early on a dumb terminal.
  export TERM=xterm
  builtin cd && exec "$tow_limiter" -s KILL "$@" "$tow_report" 20>&1 >/dev/null <<<"$tow_report"
) 2>/dev/null

# read_profile SECONDS SHELL_COMMAND...: fails, and changes nothing, if the shell gave no report.
read_profile() {
  local tow_entry tow_entries=() tow_own
  {
    IFS= read -r -d '' tow_entry && IFS= read -r -d '' tow_own || return
    # What the profile left running may hold the pipe open, so the last variable ends the report.
    until [[ $tow_entry == TOW_READ=1 ]]; do
      IFS= read -r -d '' tow_entry || return
      tow_entries+=("$tow_entry")
    done
  } < <(login_report "$@")
  clear_variables
  take_variables < <(printf '%s\0' "${tow_entries[@]}")
  unset TOW_READ TERM
  # Below level 2, a bash that finds itself under sshd reads ~/.bashrc, even for a script of ours.
  export SHLVL=2
  export TOW_UMASK=${tow_own%%$'\n'*}
  tow_limits=${tow_own#*$'\n'}
}

take_profile() {
  local tow_own=("$BASH" -lic) tow_name
  tow_interactive=1
  export -nf section
  # Other shells read their files for the command that sshd runs. zsh keeps one for interactive use.
  # shellcheck disable=SC2016
  [[ ${SHELL:-} != */zsh ]] || tow_own=("$BASH" -lc 'exec "$0" -lic "$1"' "$SHELL")
  if ! read_profile 15 "${tow_own[@]}"; then
    tow_interactive=
    read_profile 0 "$BASH" -lc
  fi
  # Functions that came from a file which sshd's shell read.
  while read -r _ _ tow_name; do unset -f "$tow_name"; done < <(declare -Fx)
  command -v sbatch >/dev/null || find_slurm
  # A daemon that runs inside a job must not hand that job's figures to another.
  [[ -z ${TOW_KEPT_SLURM_JOB_ID:-} ]] || unset "${!TOW_KEPT_SLURM_@}"
}

# Slurm may be put on PATH by the login files of another shell.
find_slurm() {
  local tow_flags tow_line
  for tow_flags in -l '-l -i'; do
    # shellcheck disable=SC2086
    while IFS= read -r tow_line; do
      case $tow_line in
        PATH=*) PATH=$PATH:${tow_line#*=} ;;
        SLURM_CONF*=* | LD_LIBRARY_PATH=*) export "${tow_line?}" ;;
      esac
    done < <(echo 'echo; /usr/bin/env; exit' | timeout -s KILL 10 "${SHELL:-bash}" $tow_flags 2>/dev/null)
    ! command -v sbatch >/dev/null || break
  done
}

# Here it would cut `read` short.
# shellcheck disable=SC2031
tow_idle_limit=${TMOUT:-}
unset TMOUT
take_profile

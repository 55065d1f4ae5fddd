# shellcheck shell=bash
# A lane's starter: a shell that is as a task's script finds it, and forks the lane's members. That is several times
# quicker than a new shell for each. It has no variable or function but the task's and those that start with tow_.
#
# $0 is the members' script, and descriptor 5 has the shell text that prepares this shell. Each line of stdin is
# `INDEX MEMBER`, and is answered with `PID CODE`. Descriptor 3 is the dispatcher's inbox.
# In a subshell, bash has read all this before the task's aliases, and does not take a suspension for an end.
(
  # shellcheck source=/dev/null
  . /dev/fd/5
  # bash would report each member that is killed.
  exec 5<&- 2>/dev/null
  # shellcheck disable=SC2086
  builtin trap : TERM HUP INT QUIT ABRT $TOW_WARNINGS
  # Each in a process group of its own, for a script that ends with `kill 0`.
  builtin set -m
  while IFS=' ' TMOUT=0 builtin read -r tow_index TOW_MEMBER; do
    TOW_MANAGED=$((tow_first + TOW_MEMBER))
    # In the foreground, since bash may lose the status of a child that ends as a signal interrupts `wait`.
    (
      builtin set +m
      builtin printf '%s ' "$BASHPID"
      builtin echo "runs $tow_lane $BASHPID $tow_index $TOW_MANAGED" >&3
      exec 3>&- </dev/null >>"$TOW_LAUNCH/$TOW_MANAGED/run-0.log" 2>&1
      builtin ulimit -S -x "$tow_mark" 2>/dev/null
      builtin cd "$TOW_LAUNCH/$TOW_MANAGED/work" || builtin exit
      builtin unset OLDPWD
      SLURM_SUBMIT_DIR=$PWD SECONDS=0
      builtin eval "$tow_task${tow_variables[tow_index]:-}$tow_secrets"
      # shellcheck disable=SC2016
      [[ -z $tow_shell ]] || exec "$tow_shell" -c '. "$TOW_JOB/functions.sh"; . "$TOW_JOB/options.sh"; . "$0"' "$0"
      builtin eval "$tow_options"
      # shellcheck source=/dev/null
      . "$0"
    )
    builtin echo "$?"
  done
)

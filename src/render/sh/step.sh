#!/bin/sh
# One rank of a job. Its output goes to stderr: under --unbuffered, stdout is a terminal. That
# carries our own reports instead, which keeps srun's remarks on exit codes out of the log.
exec 3>&1 1>&2
trap : TERM
shell='sh'
! command -v bash >/dev/null || shell=bash
# shellcheck disable=SC2016
"$shell" -c '. "$TOW_HOLD/enter.sh"; . "$0"' "$TOW_JOB/$TOW_PHASE.sh" </dev/null
echo "tow exited $TOW_RANK $?" >&3
read -r _
exit 0

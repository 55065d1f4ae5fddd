# shellcheck shell=sh
# Follows inherit.sh in a session that a relay starts itself: on a login node, or beside a job that has no workers.
unset TOW_JOB TOW_PHASE TOW_SHELL OLDPWD
export SHELL="${SHELL:-/bin/bash}"
tow_restore_variables

# tow_join_job NAME NODES COUNT NODE: gives the session the job's variables in place of its relay's step's.
tow_join_job() {
  TOW_ALL_NODES=$2 TOW_ALL_COUNT=$3 TOW_RANK=$4
  tow_leave_step
  tow_leave_login_node
  export SLURM_JOB_NAME="$1"
}

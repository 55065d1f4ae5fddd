# shellcheck shell=bash
# Puts back what a purge has taken from $hold or a job from $run, and what could not be written at the time.

# Other computers find the allocation by these.
remember_files() {
  record=
  read -r record 2>/dev/null <"$hold/record.json"
  # The answer of sbatch may never have reached the computer that waits for it.
  echo "$SLURM_JOB_ID" >"$hold/slurm-job-id"
}

# Nothing is made in a directory that is not there: its file system may only be away.
restore_files() {
  local first
  [[ -d $hold ]] || return 0
  write_scripts missing
  [[ -n ${TOW_CONTAINER:-} ]] || refresh_host
  [[ -s $hold/slurm-job-id ]] || echo "$SLURM_JOB_ID" >"$hold/slurm-job-id"
  [[ -s $hold/record.json || -z $record ]] || echo "$record" >"$hold/record.json"
  [[ -s $hold/autostop || -z $idle_ending ]] || echo "$idle_minutes $idle_ending $idle_unless" >"$hold/autostop"
  read -r _ first _ <"$hold/events"
  [[ $first != format || -n ${journal_is_behind:-} ]] || return 0
  journal_is_behind=
  rewrite_journal || journal_is_behind=1
} 2>/dev/null

# From the copy on this node's own disk.
rewrite_journal() {
  { printf '%(%s)T format 2\n' -1 && grep -vE '^[0-9]+ (busy|progress)' /proc/self/fd/4; } >"$hold/events.new" &&
    mv "$hold/events.new" "$hold/events"
}

# The runner still has its inbox and its journal open, so a new link is led to those.
restore_scratch() {
  local descriptors=/proc/$BASHPID/fd
  [[ ! -p $run/requests || ! -e $run/events ]] || return 0
  share_scratch "$run" || return 0
  [[ -p $run/requests ]] || ln -sfn "$descriptors/3" "$run/requests"
  [[ -e $run/events ]] || ln -sfn "$descriptors/4" "$run/events"
} 2>/dev/null

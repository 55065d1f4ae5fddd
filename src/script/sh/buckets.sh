# shellcheck shell=bash
# The head's end of the buckets' mounts. A *mounter* on each node holds them, outside any container, in a step that lasts as
# long as the job. The rendered `each_bucket FUNCTION` calls that with each bucket's KEY URL OPTION...
#
# Mounters get:  seal, once all have mounted | flush ID | quit
# They answer:   mounted | uploading, every second of a flush | flushed ID [FAILURE...] | bucket_lost FAILURE...
# and when their step has ended, `mounters_gone` follows. Hook: `on_no_buckets`.

on_buckets=start_mounters on_mounters=hear_mounters on_job_start=fail_without_bucket on_ranks_done=flush_buckets on_cancel=stop_flushing
# shellcheck disable=SC2034 # Only a runner winds up.
on_wind_up=finish_uploads on_leave=leave_buckets
# By job, how many mounters have yet to say that its files are uploaded. The hold itself is job 0.
declare -A flushing=()

start_mounters() {
  local on_request=: unmounted
  # Hidden, since `rm -rf /tmp/*` must not empty a bucket.
  TOW_BUCKETS=$(lasting_scratch)/.${run##*/}
  export TOW_BUCKETS
  mounter_nodes=("${nodes[@]}")
  [[ -z $copies_buckets ]] || TOW_BUCKETS=$dir/buckets mounter_nodes=("${nodes[0]}")
  "$on_progress" "preparing the buckets"
  find_patience
  exec {to_mounters}<> <(:)
  while :; do
    unmounted=${#mounter_nodes[@]} bucket_failure='' mounters_run=1
    # Not as a child: without cgroups, Slurm's last TERM would make srun kill them before they unmount.
    mounters=$(set -m; run_mounters >&2 & echo $!)
    while ((unmounted)) && [[ -n $mounters_run && -z $bucket_failure ]]; do next_event; done
    ((unmounted)) || { tell_mounters seal && return; }
    { [[ -z $bucket_failure ]] && await_controller; } || break
  done
  echo "tow: ${bucket_failure:-the step that mounts the buckets did not start}" >&2
  "$on_no_buckets"
}

# The directory that holds the job's scratch, unless that is a /tmp of the job's own. Older versions of Slurm empty such a one at
# their first TERM, which is when a task saves its state.
lasting_scratch() {
  local place
  if [[ $run == /tmp/* && $(srun --version) =~ \ 2[23]\. ]] && grep -qE "/\.${SLURM_JOB_ID}[^ ]* /tmp " /proc/self/mountinfo; then
    for place in /var/tmp /dev/shm; do [[ ! -w $place ]] || { echo "$place" && return; }; done
  fi
  echo "${run%/*}"
}

run_mounters() {
  set +m
  trap '' TERM
  # Of the task's variables, only those that say how to reach a bucket.
  # shellcheck source=/dev/null
  eval "$(tow_link() { :; }; TOW_JOB=$hold/jobs/0 && . "$TOW_JOB/env.sh" &&
    for name in ${!AWS_@} ${!AZURE_@} ${!RCLONE_@} ${!GOOGLE_@} ${!CLOUDSDK_@}; do [[ -z ${!name} ]] || printf 'export %s=%q\n' "$name" "${!name}"; done)"
  # shellcheck disable=SC2016
  TOW_MOUNTER=$(declare -f each_bucket read_request is_ending share_scratch refuse_scratch; declare -p self patience dir copies_buckets) \
    srun "${step_options[@]}" --overlap --job-name=tow-buckets --nodelist="$(IFS=, && echo "${mounter_nodes[*]}")" \
    --nodes="${#mounter_nodes[@]}" --ntasks="${#mounter_nodes[@]}" --cpus-per-task="$cpus" --kill-on-bad-exit=1 --wait=0 \
    bash -c 'eval "$TOW_MOUNTER"; . "$TOW_HOLD/mounter.sh"' <&"$to_mounters" >&3
  echo mounters_gone >&3
}

# The space is for `read_request`.
tell_mounters() { echo " $*" >&"$to_mounters"; }

hear_mounters() {
  local id
  case $1 in
    mounted) unmounted=$((unmounted - 1)) ;;
    bucket_lost) lose_buckets "${*:2}" ;;
    flushed)
      (($# == 2)) || fail_job "$2" "${*:3}"
      [[ -z ${flushing[$2]} ]] || ((--flushing[$2])) || end_flush "$2"
      ;;
    uploading) silent_ticks=0 ;;
    # An srun whose slurmstepd has died waits for ever, so a flush may be silent for only ten minutes.
    tick)
      silent_ticks=$((${#flushing[@]} ? ${silent_ticks:-0} + 1 : 0))
      ((silent_ticks * 5 <= 10 * ${TOW_RUNNER_MINUTE:-60})) || { lose_buckets "the step that mounts the buckets does not answer" && hear_mounters mounters_gone; }
      ;;
    mounters_gone)
      mounters_run=
      ((${unmounted:-0})) || lose_buckets "the step that mounts the buckets has ended"
      for id in "${!flushing[@]}"; do end_flush "$id"; done
      ;;
  esac
}

# A running container cannot be given a new mount, so the loss is for good.
lose_buckets() {
  local id
  [[ -z $bucket_failure ]] || return 0
  bucket_failure=$1
  ((${unmounted:-0})) || "$on_warning" "$1${allocation:+; \`tow stop $allocation\` and \`tow start $allocation\` mount it again}"
  for id in "${!live_jobs[@]}"; do
    fail_job "$id" "$1"
    [[ -n ${flushing[$id]} ]] || stop_job "$id"
  done
}

fail_without_bucket() { [[ -z $bucket_failure ]] || fail_job "$1" "$bucket_failure"; }

# fail_job ID WORDS: one that has failed by itself keeps its exit code.
fail_job() {
  [[ -n ${live_jobs[$1]} ]] || { "$on_warning" "$2"; return; }
  remark "$1" "$2"
  jobs[$1.cause]=bucket
  ((jobs[$1.code])) || jobs[$1.code]=1
}

# Ends a job once what it wrote is uploaded. A cancelled one's uploads go on without it.
flush_buckets() {
  flushing[$1]=${#mounter_nodes[@]}
  if [[ -n $mounters_run && -z ${jobs[$1.cancelled]} ]]; then tell_mounters flush "$1"; else end_flush "$1"; fi
}

stop_flushing() { [[ -z ${flushing[$1]} ]] || end_flush "$1"; }

end_flush() {
  unset "flushing[$1]"
  (($1 == 0)) || { signalled=${jobs[$1.signalled]} && end_job "$1"; }
}

# Before an allocation gives its nodes back, while no clock of Slurm's is running.
finish_uploads() {
  local id
  for id in "${!live_jobs[@]}"; do cancel_job "$id"; done
  while ((${#live_jobs[@]})); do next_event; done
  flush_buckets 0
  while [[ -n ${flushing[0]} ]]; do next_event; done
  [[ ! -d $dir/unsent ]] || "$on_warning" "what could not be uploaded to a bucket is kept in $dir/unsent"
}

leave_buckets() {
  local line silence=0
  [[ -n ${mounters:-} ]] || return 0
  tell_mounters quit
  # Not by `mounters_gone`, which a runner may have read. Its descriptors go at once, however late it is reaped.
  while [[ -e /proc/$mounters/fd/3 ]]; do
    ((silence++ < 10 * ${TOW_RUNNER_MINUTE:-60} * 20)) || { echo 'tow: the step that mounts the buckets has not ended, and is left to Slurm' >&2 && return; }
    # A line that the timeout tears is no loss, since another follows.
    if read -r -t 0.05 -u 3 line && [[ $line == uploading ]]; then silence=0; fi
  done
}

# shellcheck shell=bash
# `--notify`, as far as a batch script can see to it. The daemon sends whatever is not marked as sent in `notified`.
#
# A launch's directory has the file `notify` if all its jobs went to this site. script/notify.rs writes it, with the
# variables that start with notify_. Each function takes that directory.

# notify_of_start DIRECTORY: by the first of its batch jobs.
notify_of_start() { [[ ! -e $1/notify ]] || tell_start "$@"; }

tell_start() (
  { read_notify "$1" && mkdir "$1/notified/start"; } || exit 0
  waited=$(($(date +%s) - notify_since)) && words="has started, after $((waited / 60)) min in the queue"
  if ((waited < 5 * ${TOW_RUNNER_MINUTE:-60})); then
    : >"$1/notified/start-sent"
  elif [[ -n $notify_url ]]; then
    post "$1" start RUNNING "$words"
  else
    mail_news "$notify_mail" "$notify_title $words" "${notify_options[@]}" && : >"$1/notified/start-sent"
  fi
  # Slurm then mails however it ends, once for an array. Asked for any sooner, it would also mail of a move to another site.
  [[ -z $notify_mail || -n ${pool:-} || ${SLURM_ARRAY_TASK_COUNT:-1} != "$notify_runs" ]] ||
    ask_for_mail "$1" "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" END,FAIL
) &>/dev/null

# notify_of_end DIRECTORY LISTER: if every run has ended. The function LISTER prints their states' names.
notify_of_end() { [[ ! -e $1/notify ]] || tell_end "$@"; }

tell_end() (
  { read_notify "$1" && sum_up < <("$2" "$1") && mkdir "$1/notified/end"; } || exit 0
  if [[ -n $notify_url ]]; then
    post "$1" end "$verdict" "$verdict${summary:+: $summary}" && rm -f "$1/notify"
    exit 0
  fi
  if [[ $(ls "$1/notified") == *end-sent* ]]; then
    # An array's mail is Slurm's own summary.
    [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || exit 0
  else
    # Once Slurm has begun to end a job, it is too late.
    { ! is_ending && ask_for_mail "$1" "$self" END,FAIL,ARRAY_TASKS; } || exit 0
  fi
  # The name is all that a job can put in Slurm's mail.
  timeout 10 scontrol update JobId="$self" JobName="$notify_title $verdict${summary:+: $summary}."
) &>/dev/null

# shellcheck source=/dev/null
read_notify() { . "$1/notify" && mkdir -p "$1/notified"; }

# ask_for_mail DIRECTORY JOB TYPES: an array's update fails for a member that has ended, so the outcome is looked up.
ask_for_mail() {
  timeout 10 scontrol update JobId="$2" MailUser="$notify_mail" MailType="$3"
  [[ $(timeout 10 scontrol show job "$self") == *MailType=*END* ]] && : >"$1/notified/end-sent"
}

# post DIRECTORY EVENT STATUS WORDS
post() {
  local text="\"$notify_json_title $4\""
  curl --disable --silent --fail --globoff --max-time 10 --output /dev/null --config <(echo "$notify_url") \
    --header 'Content-Type: application/json' --data-binary "{\"text\":$text,\"content\":$text,\"event\":\"$2\",\"status\":\"$3\"}" &&
    : >"$1/notified/$2-sent"
}

# Reads states' names, and sets `verdict` and `summary`. Fails unless all runs have ended, or a pipeline has failed.
sum_up() {
  local member state code reason succeeded=0 failed=0 cancelled=0 followed=0 cause=''
  while IFS=. read -r member _ _ _ state _ _ _ _ _ _ code reason _; do
    case $state.$reason in
      SUCCEEDED.*) succeeded=$((succeeded + 1)) ;;
      CANCELLED.primary_ended | CANCELLED.earlier_task) followed=$((followed + 1)) ;;
      CANCELLED.* | INTERRUPTED.cancelled) cancelled=$((cancelled + 1)) ;;
      FAILED* | INTERRUPTED.timeout)
        [[ $state == FAILED* || ${max_slots:-0} == 0 ]] || return
        [[ $reason != exit ]] || reason="exit code $code"
        [[ $state != FAILED_SETUP ]] || reason="setup: $reason"
        ((notify_jobs == 1)) || reason="job $((notify_first + member)): $reason"
        ((failed++)) || cause=${reason//_/ }
        ;;
      *) return 1 ;;
    esac
  done < <(grep -E '^[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+\.[-A-Za-z0-9_.,]+$' | sort -t. -k1,1n -k2,2n -k3,3nr -k4,4nr | sort -s -u -t. -k1,1n -k2,2n)
  ((succeeded + failed + cancelled + followed >= notify_runs)) || [[ -n ${in_series:-} && $failed$cancelled != 00 ]] || return
  if ((failed)); then verdict=FAILED; elif ((cancelled)); then verdict=CANCELLED; else verdict=SUCCEEDED; fi
  summary=$cause
  ((notify_jobs == 1)) || summary="$succeeded succeeded, $failed failed, $cancelled cancelled${cause:+; $cause}"
}

# For a managed job. While its own thousand has not ended, it reads no other.
list_states() {
  local expected own
  own=$(ls -f "$states") && mapfile -t expected <"$1/expected" || return
  [[ -n ${in_series:-} ]] || { [[ $own != *.RUNNING.* ]] && (($(grep -c '^[0-9]' <<<"$own") >= expected[shard + 1])); } || return
  printf '%s\0' "$1"/states{,/more/*} | xargs -0 ls -f
  list_retries "$1"
}

list_journals() {
  find "$1/journals" -type f -exec sed -n 's/.*job //p' {} +
  list_retries "$1"
}

# A retry that has not started has no state yet.
list_retries() { find "$1/retries" -type f -printf '%f.0.PENDING\n'; }

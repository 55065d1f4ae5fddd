# shellcheck shell=bash
# `--notify`, as far as a batch script can see to it. The daemon sends whatever is not marked as sent in `notified`.
#
# A launch's directory has the file `notify` if all its jobs went to this site. script/notify.rs writes it, with
# these variables. Each function takes that directory.
notify_mail='' notify_url='' notify_title='' notify_json_title='' notify_options=() notify_since=0 notify_first=0 notify_jobs=0 notify_runs=0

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
  # Slurm then mails however it ends. Asked for any sooner, it would also mail of a move to another site.
  [[ -z $notify_mail || -n ${pool:-} || $notify_runs != 1 ]] || ask_for_mail "$1"
) &>/dev/null

# notify_of_end DIRECTORY LISTER: if every run has ended. The function LISTER prints their states' names.
notify_of_end() { [[ ! -e $1/notify ]] || tell_end "$@"; }

tell_end() (
  { read_notify "$1" && sum_up < <("$2" "$1") && mkdir "$1/notified/end"; } || exit 0
  words=$verdict${summary:+: $summary}
  if [[ -n $notify_url ]]; then
    post "$1" end "$verdict" "$words" && rm -f "$1/notify"
  elif [[ $(ls "$1/notified") == *end-sent* ]] || { ! is_ending && ask_for_mail "$1"; }; then
    # The name is all that a job can put in Slurm's mail.
    timeout 10 scontrol update JobId="$self" JobName="$notify_title $words."
  else
    # Once Slurm has begun to end a job, it is too late to ask.
    mail_news "$notify_mail" "$notify_title $words" "${notify_options[@]}" && : >"$1/notified/end-sent"
  fi
) &>/dev/null

# shellcheck source=/dev/null
read_notify() { . "$1/notify" && mkdir -p "$1/notified"; }

# Of this job's own end.
ask_for_mail() {
  timeout 10 scontrol update JobId="$self" MailUser="$notify_mail" MailType=END,FAIL,ARRAY_TASKS && : >"$1/notified/end-sent"
}

# post DIRECTORY EVENT STATUS WORDS
post() {
  local text="\"$notify_json_title $4\""
  [[ $(curl --disable --silent --globoff --max-time 10 --output /dev/null --write-out '%{http_code}' --config <(echo "$notify_url") \
    --header 'Content-Type: application/json' --data-binary "{\"text\":$text,\"content\":$text,\"event\":\"$2\",\"status\":\"$3\"}") == 2* ]] &&
    : >"$1/notified/$2-sent"
}

# Reads states' names, and sets `verdict` and `summary`. Fails unless all runs have ended, or a pipeline has failed.
sum_up() {
  local member task state code reason succeeded=0 failed=0 cancelled=0 followed=0 cause=''
  while IFS=. read -r member task _ _ state _ _ _ _ _ _ code reason _; do
    case $state.$reason in
      SUCCEEDED.*) succeeded=$((succeeded + 1)) ;;
      CANCELLED.primary_ended | CANCELLED.earlier_task) followed=$((followed + 1)) ;;
      CANCELLED.* | INTERRUPTED.cancelled) cancelled=$((cancelled + 1)) ;;
      FAILED* | INTERRUPTED.timeout)
        [[ $state == FAILED* || ${max_slots:-0} == 0 ]] || return
        [[ $reason != exit ]] || reason="exit code $code"
        [[ $state != FAILED_SETUP ]] || reason="setup: $reason"
        ((notify_jobs == 1)) || reason="job $((notify_first + member)): $reason"
        ((notify_runs == notify_jobs)) || reason="task $task: $reason"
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

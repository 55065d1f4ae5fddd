# shellcheck shell=bash
# A managed job's `event_callback`, which its batch script calls, or the daemon on a login node for what the script cannot see.
# It needs `launch`, `first`, `task`, and the shell text in `callback` and `callback_variables`.

# They may be removed before the last call.
callback_secrets=$(for file in "$launch/jobs/$task"/secrets-*; do :; done && cat "$file" 2>/dev/null)

# call_back MEMBER ATTEMPT STATUS [RECOVERIES]: unless that has been called for, by either side.
call_back() (
  event=$3${4:+-$4}
  [[ $3 != SUCCEEDED && $3 != FAILED && $3 != CANCELLED ]] || event=END
  [[ $event == END ]] || ! compgen -G "$launch/callbacks/$1.$task.$2.EN[D]" >/dev/null || exit 0
  (umask 077 && mkdir -p "$launch/callbacks" && mkdir "$launch/callbacks/$1.$task.$2.$event") 2>/dev/null || exit 0
  export TOW_LAUNCH=$launch TOW_MEMBER=$1 TOW_MANAGED=$((first + $1))
  exec </dev/null >>"$launch/callbacks/$TOW_MANAGED.log" 2>&1
  cd || exit
  set -- "$3" "$task" "$callback" "$(type -P timeout)"
  eval "$callback_variables"$'\n'"$callback_secrets"
  JOB_STATUS=$1 JOB_ID=$TOW_MANAGED TASK_ID=$2 EVENT_TYPE=Spot "$4" --kill-after=5 120 "$BASH" -c "$3" ||
    echo "tow: event_callback for $1 ended with exit code $?"
)

# announce STATUS [RECOVERIES]: for this batch script's own job. The calls come in order, and it does not wait for them.
announce() {
  {
    trap '' TERM
    while [[ -n ${announcing:-} && -e /proc/$announcing/fd/2 ]]; do sleep 0.05; done
    call_back "$member" "$attempt" "$@"
  } &
  announcing=$!
}

on_event=announce

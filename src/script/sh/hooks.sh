# shellcheck shell=bash
# The head's part in running hooks. $hold/jobs/0/hooks has a line `NUMBER SECONDS EVENT...` for each, and the workers run them.
# One event fires for each time that the nodes go. Hook: `on_warning WORDS`.

hook_event='' hooks_running=0

may_fire_hooks() { [[ -z $hook_event && $workers_are == up && -e $hold/jobs/0/hooks ]]; }

# fire_hooks EVENT [after-term]: those for a preemption run on every node, and the others on the first.
fire_hooks() {
  local lines
  may_fire_hooks || return 0
  # TERM may cut this short at any line, and it is then called again. So it starts no program, and notes the event last.
  read -r -d '' lines <"$hold/jobs/0/hooks"
  if [[ $lines == *" $1"* ]]; then
    if [[ $1 == preemption ]]; then hooks_running=${#nodes[@]}; else hooks_running=1; fi
    tell_workers hook "$1" "$hooks_running" "${@:2}"
  fi
  hook_event=$1
}

# hooks_ended [FAILED]
hooks_ended() {
  hooks_running=$((hooks_running - 1))
  [[ -z ${1:-} ]] || "$on_warning" "a hook for $hook_event failed${allocation:+; \`tow logs $allocation --hook\` shows its output}"
}

# Fires the hooks if Slurm is taking the nodes.
fire_hooks_if_ending() {
  local cause signalled=TERM
  may_fire_hooks && find_cause || return 0
  if [[ $cause == cancelled ]]; then fire_hooks down after-term; else fire_hooks preemption after-term; fi
}

await_hooks() {
  while ((hooks_running > 0)) && [[ $workers_are == up ]] && ! has_silent_node; do next_event; done
}

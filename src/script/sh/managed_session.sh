# shellcheck shell=bash
# For a relay on a managed job's node. Few such jobs are ever entered, so they keep nothing ready but their workers' inboxes.

# wake_sessions NODE SCRIPT [TOOL...]: has the worker start its session host, and lends a container the tools.
wake_sessions() {
  local session_tools=("${@:3}")
  [[ -p $session_dir/inbox ]] || { echo "the job is ending, or has emptied the node's /tmp; --host enters it even so" >&2 && return 1; }
  [[ -e $session_dir/sessions.sh ]] || { printf %s "$2" >sessions.sh && mv -f sessions.sh "$session_dir"; } || return
  [[ -z ${3:-} || ! -e $session_dir/tools || -x $session_dir/tools/$3 ]] || copy_session_tools "$session_dir/tools"
  echo "sessions $1 brought" 1<>"$session_dir/inbox"
}

# open_managed_session [RANK_PID]: Apptainer gives each rank namespaces of its own, and only from inside those can a
# debugger look at it. So the relay starts the session there, if it can, with the session host's variables.
open_managed_session() {
  local rank_pid=${1:-0} door=/.towline/$SLURMD_NODENAME/door
  await_sessions || return
  if [[ -e $session_dir/../enter && /proc/$rank_pid/root$door -ef $session_dir ]] && (beside_rank sh -c :) 2>/dev/null; then
    open_plain_session start_beside_rank
  else
    open_session
  fi
}

# shellcheck disable=SC2016
start_beside_rank() { beside_rank sh -c 'TOW_JOB=$0 exec sh "$0/start.sh"' "$door/${box##*/}"; }

# beside_rank COMMAND...: turns this subshell into it. No variable is an argument, which other users could read.
beside_rank() {
  local entry environ
  environ=/proc/$(<"$session_dir/pid")/environ
  set -- "$(type -P nsenter)" --target "$rank_pid" --user --mount --root --wd --preserve-credentials "$@"
  # shellcheck disable=SC2046
  export -n $(compgen -e)
  while IFS= read -r -d '' entry; do export "${entry?}" 2>/dev/null || :; done <"$environ" && exec "$@"
}

# shellcheck shell=bash
# make_scratch: makes `run`, the job's directory on this node's own disk, below the setting in $tmp.
# Sets `noexec` if programs cannot run there.
make_scratch() {
  local place
  if [[ -n $tmp ]]; then place=$(expand_path "$tmp") || return; else place=$(own_scratch); fi
  [[ -d $place ]] || mkdir -p "$place"
  run=$(mktemp -d "$place/towline-$SLURM_JOB_ID.XXXXXX") || refuse_scratch "$place" || return
  noexec=
  { : >"$run/trial" && chmod +x "$run/trial" && [[ -x $run/trial ]]; } || noexec=1
}

# What the site gives each job, or else /tmp. Any other TMPDIR may be on shared storage.
own_scratch() {
  local place own=${TMPDIR:-}
  [[ $own == *"$SLURM_JOB_ID"* ]] || own=
  for place in "${SLURM_TMPDIR:-}" "${SLURM_SCRATCH:-}" "$own"; do
    [[ ! $place =~ ^/[A-Za-z0-9_./@+-]+$ || ! -d $place || ! -w $place ]] || { echo "${place%/}" && return; }
  done
  echo /tmp
}

# expand_path TEXT: fills in $NAME and ${NAME} from the job's variables.
expand_path() {
  # shellcheck disable=SC2016
  local rest=$1 path='' name kept pattern='^([^$]*)\$(\{([A-Za-z_][A-Za-z0-9_]*)\}|([A-Za-z_][A-Za-z0-9_]*))(.*)$'
  while [[ $rest =~ $pattern ]]; do
    name=${BASH_REMATCH[3]}${BASH_REMATCH[4]} rest=${BASH_REMATCH[5]}
    kept=$(printenv "$name" || printenv "TOW_KEPT_$name")
    [[ -n $kept ]] || { echo "tow: the setting \`tmpdir\` names \$$name, which jobs on $SLURMD_NODENAME do not have" >&2 && return 1; }
    path+=${BASH_REMATCH[1]}$kept
  done
  [[ $path$rest == /* ]] || { echo "tow: the setting \`tmpdir\` comes to $path$rest, which is not an absolute path" >&2 && return 1; }
  echo "$path${rest%/}"
}

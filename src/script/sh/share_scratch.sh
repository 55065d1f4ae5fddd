# shellcheck shell=bash
# share_scratch DIRECTORY: makes the first node's `run` on this node too, or once more.
share_scratch() { { (umask 077 && mkdir -p "$1") && [[ -O $1 ]]; } || refuse_scratch "${1%/*}"; }

refuse_scratch() {
  echo "tow: cannot write to $1 on $SLURMD_NODENAME; choose another directory with the setting \`tmpdir\`" >&2
  false
}

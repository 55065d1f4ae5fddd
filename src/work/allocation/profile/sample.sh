# shellcheck shell=bash
# Runs on a node, outside any container, after processes.sh and stacks.sh. It samples the Python processes of the
# jobs whose directories are in `job_dirs`, for `seconds`. Its stdout is a tar.gz with, for each process in turn:
#   PID.about   BEGAN_MICROSECONDS JOB RANK PID WORDS
#   PID.json    py-spy's trace, or else PID.error with the reason
# It exits with 3 if it finds Python and no py-spy.

MOST_SAMPLED=200

# Sets `job_of` and `rank_of`, by process. One that has set its title has lost its variables, and takes its parent's.
find_ranks() {
  local path entry job node rank mpi_rank slurm_rank pid parents=() stat count=-1
  for path in /proc/[0-9]*; do
    pid=${path#/proc/}
    { [[ -O $path ]] && read_stat "$pid"; } || continue
    job='' node='' rank='' mpi_rank='' slurm_rank=''
    while IFS= read -r -d '' entry; do
      case $entry in
        TOW_JOB=*) job=${entry#*=} ;;
        SLURMD_NODENAME=*) node=${entry#*=} ;;
        RANK=*) rank=${entry#*=} ;;
        OMPI_COMM_WORLD_RANK=*) mpi_rank=${entry#*=} ;;
        SLURM_PROCID=*) slurm_rank=${entry#*=} ;;
      esac
    done <"$path/environ"
    [[ -n $job ]] || parents[pid]=${stat[1]}
    [[ $node == "$SLURMD_NODENAME" && -n $job && -n ${job_dirs[$job]} ]] || continue
    rank=${rank:-${mpi_rank:-$slurm_rank}}
    [[ $rank =~ ^[0-9]+$ ]] || rank=0
    job_of[pid]=${job##*/} rank_of[pid]=$rank
  done 2>/dev/null
  while ((count != ${#job_of[@]})); do
    count=${#job_of[@]}
    for pid in "${!parents[@]}"; do
      [[ -z ${job_of[parents[pid]]} ]] || job_of[pid]=${job_of[parents[pid]]} rank_of[pid]=${rank_of[parents[pid]]}
    done
  done
}

# find_py_spy PID: sets `py_spy` to the one beside that Python or on its PATH, in its container if it has one.
find_py_spy() {
  local python entry directory directories=()
  IFS= read -r -d '' python <"/proc/$1/cmdline"
  while IFS= read -r -d '' entry; do [[ $entry != PATH=* ]] || IFS=: read -ra directories <<<"${entry#*=}"; done <"/proc/$1/environ"
  for directory in "${python%/*}" "${directories[@]}"; do
    if [[ $directory == /* ]]; then py_spy=/proc/$1/root$directory/py-spy; else py_spy=/proc/$1/cwd/$directory/py-spy; fi
    [[ ! -f $py_spy || ! -x $py_spy ]] || return 0
  done
  py_spy=$(type -P py-spy)
} 2>/dev/null

# sample_process PID RATE: the kernel asks the same permission to open a process's memory as to trace it.
sample_process() {
  local words program scope
  name_process "$1"
  # Without the interpreter's directory.
  words=${words# } && program=${words%% *} && words=" ${program##*/}${words#"$program"}"
  echo "$(date +%s%6N) ${job_of[$1]} ${rank_of[$1]} $1${words:0:200}" >"$1.about"
  if [[ -d /proc/$1 ]] && ! true <"/proc/$1/mem"; then
    read -r scope </proc/sys/kernel/yama/ptrace_scope
    echo "the node forbids reading another process's memory${scope:+ (kernel.yama.ptrace_scope is $scope)}" >"$1.error"
  elif RUST_BACKTRACE=0 "$py_spy" record --pid "$1" --duration "$seconds" --rate "$2" --idle --nonblocking \
    --format chrometrace --output "$1.json" >/dev/null 2>"$1.error"; then
    rm "$1.error"
  else
    rm -f "$1.json"
  fi
} 2>/dev/null

# sample_all PID...: many processes share 1,600 samples a second, so that the job keeps its CPUs.
sample_all() {
  local pid
  for pid; do sample_process "$pid" $(($# > 16 ? 1600 / $# : 100)) & done
  wait
}

sample_ranks() {
  local job_of=() rank_of=() pythons=() pid py_spy=''
  shopt -s extglob
  find_ranks
  for pid in "${!job_of[@]}"; do ! is_python "$pid" || pythons+=("$pid"); done
  for pid in "${pythons[@]}"; do [[ -n $py_spy ]] || find_py_spy "$pid"; done
  [[ -n $py_spy || ${#pythons[@]} == 0 ]] || exit 3
  ((${#pythons[@]} <= MOST_SAMPLED)) || echo "only the first $MOST_SAMPLED of ${#pythons[@]} Python processes were sampled" >&2
  pythons=("${pythons[@]:0:MOST_SAMPLED}")
  mkdir traces && cd traces || exit
  set -m
  sample_all "${pythons[@]}" &
  set +m
  # The relay removes this directory when its stream is closed, as after Ctrl-C.
  while kill -0 $!; do [[ -d $PWD ]] || kill -KILL -- "-$!"; sleep 0.1; done 2>/dev/null
  shopt -s nullglob
  tar --create --gzip --files-from=/dev/null -- *
}

sample_ranks

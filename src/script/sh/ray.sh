#!/bin/bash
# ~/sky_templates/ray/start_cluster and stop_cluster: a Ray cluster on the job's nodes. Every rank calls it. It reads
# RAY_CMD, RAY_HEAD_PORT, RAY_HEAD_IP_ADDRESS, RAY_DASHBOARD_HOST, RAY_DASHBOARD_PORT and RAY_DASHBOARD_AGENT_LISTEN_PORT.
# It is one subshell, since scripts also source it.
(
  set +eu
  eval "ray=(${RAY_CMD:-ray})"
  port=${RAY_HEAD_PORT:-6379} rank=${SKYPILOT_NODE_RANK:-${SKYPILOT_SETUP_NODE_RANK:-0}}
  mapfile -t addresses <<<"${SKYPILOT_NODE_IPS:-$SKYPILOT_SETUP_NODE_IPS}"
  # This node's own, with the process that holds its part of the cluster.
  state=${TMPDIR:-/tmp}/tow-ray-$SLURM_JOB_ID-$SLURMD_NODENAME-$port
  # On shared storage, a file for each node that has joined. So none joins a stranger's cluster on the same port.
  joined=$TOW_JOB/ray-$port

  fail() { echo "tow: $*" >&2; exit 1; }
  is_running() { read -r pid <"$state.pid" && [[ -e /proc/$pid/fd/1 ]]; } 2>/dev/null
  have_joined() { compgen -G "$joined-*" | { mapfile -t files && ((${#files[@]} >= $1)); }; }
  has_started() {
    is_running || { cat "$state.log" >&2 && fail 'Ray did not start'; }
    grep -q 'Ray runtime started' "$state.log"
  }
  # await WHAT COMMAND...
  await() {
    local until=$((SECONDS + 300))
    until "${@:2}"; do
      ((SECONDS < until)) || fail "$1 did not come within five minutes"
      sleep 0.3
    done
  }

  # The dashboard and `ray job` need the `default` extra.
  install_ray() {
    local version
    version=$("${ray[@]}" --version 2>/dev/null) && "${ray[@]}" list --help &>/dev/null && return
    set -- install --quiet "ray[default]${version:+==${version##* }}"
    uv pip "$@" 2>/dev/null || python3 -m pip "$@" || fail "install 'ray[default]' in setup"
  }

  # Newer versions of Ray need one token on every node. It travels in the first node's file.
  token=~/.ray/auth_token
  keep_token() { (umask 077 && mkdir -p "${token%/*}" && cat >"$token.$rank" && mv "$token.$rank" "$token"); }

  if [[ ${BASH_SOURCE[0]##*/} == stop_cluster ]]; then
    # `ray stop` would end the Ray of the user's other jobs on this node too.
    ! is_running || { kill -- "-$pid" && while is_running; do sleep 0.1; done; }
    exit 0
  fi

  if ! is_running; then
    options=(--block --disable-usage-stats --num-gpus="${SKYPILOT_NUM_GPUS_PER_NODE:-${SKYPILOT_SETUP_NUM_GPUS_PER_NODE:-0}}"
      --num-cpus="${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-$(nproc)}}" --dashboard-agent-listen-port="${RAY_DASHBOARD_AGENT_LISTEN_PORT:-0}")
    if ((rank == 0)); then
      rm -f "$joined"-*
      [[ -s $token ]] || head -c 32 /dev/urandom | sha256sum | cut -c -64 | keep_token
      ! (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null || fail "another program on this node has port $port; set RAY_HEAD_PORT to a free one"
      options+=(--head --port="$port" --node-ip-address="${RAY_HEAD_IP_ADDRESS:-${addresses[0]}}"
        --dashboard-host="${RAY_DASHBOARD_HOST:-127.0.0.1}" --dashboard-port="${RAY_DASHBOARD_PORT:-8265}")
    else
      # The first node also installs first, since the nodes may share their packages.
      await "Ray's head" have_joined 1
      keep_token <"$joined-0"
      options+=(--address="${RAY_HEAD_IP_ADDRESS:-${addresses[0]}}:$port" --node-ip-address="${addresses[rank]}")
    fi
    install_ray
    set -m
    PYTHONUNBUFFERED=1 "${ray[@]}" start "${options[@]}" </dev/null &>"$state.log" &
    echo $! >"$state.pid"
    set +m
    await Ray has_started
  fi
  (umask 077 && cp "$token" "$joined.$rank" && mv "$joined.$rank" "$joined-$rank")
  ((rank)) || { await 'every node' have_joined "${#addresses[@]}" && echo "Ray runs on ${#addresses[@]} of the job's nodes, at ${addresses[0]}:$port."; }
  true
)

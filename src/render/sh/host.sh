# shellcheck shell=bash
start_up() {
  find_nodes
  if [[ -n $TOW_PRIVATE_HOME && ! -e $TOW_PRIVATE_HOME/.cache ]]; then
    mkdir -p "$HOME/.cache" && ln -s "$HOME/.cache" "$TOW_PRIVATE_HOME/.cache"
  fi
  command -v python3 >/dev/null || return 0
  export TOW_PYTHON=$dir/python
  [[ -d $TOW_PYTHON ]] && return
  mkdir -p "$TOW_PYTHON/bin" &&
    tee "$TOW_PYTHON"/bin/{python,python3,pip} <"$hold/python.sh" >"$TOW_PYTHON/bin/pip3" &&
    chmod +x "$TOW_PYTHON"/bin/*
}

way_in() { way=(); }

# shellcheck disable=SC2317
wind_down() { :; }

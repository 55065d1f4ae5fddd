#!/bin/sh
# Stands as uv and uvx. It runs the real one, which pip installs at the first use if there is none. On the host, the
# allocation's virtual environment is what `--system` means.
name=${0##*/} real='' rest=$PATH: own=${TOW_PYTHON:-$HOME/.cache}/uv-from-pip
# shellcheck disable=SC3013
while [ -n "$rest" ] && [ -z "$real" ]; do
  place=${rest%%:*} rest=${rest#*:}
  [ ! -f "$place/$name" ] || [ -e "$place/own-gpus" ] || [ "$place/$name" -ef "$0" ] || real=$place/$name
done

if [ -z "$real" ]; then
  real=$own/bin/$name
  if [ ! -x "$real" ]; then
    mkdir -p "${own%/*}" && fresh=$(mktemp -d "$own.XXXXXX") || exit
    PIP_USER=no PIP_REQUIRE_VIRTUALENV=no "${TOW_PYTHON:+$TOW_PYTHON/bin/}python3" -m pip install --quiet --disable-pip-version-check \
      --target "$fresh/new" uv </dev/null >"$fresh/log" 2>&1 || { tail -n 3 "$fresh/log" && echo 'tow: there is no uv here, and pip could not install it'; } >&2
    # Another node may have been quicker.
    [ -e "$own" ] || mv -T "$fresh/new" "$own" 2>/dev/null
    rm -rf "$fresh"
    [ -x "$real" ] || exit 127
  fi
fi
[ -n "${TOW_PYTHON:-}" ] || exec "$real" "$@"

# uv would take the stand-in for Python for a broken environment.
[ -e "$TOW_PYTHON/pyvenv.cfg" ] || "$TOW_PYTHON/bin/python3" -c ''
# The real home is above the workdir, and may have one too.
has_own_venv() {
  place=$PWD
  until [ -e "$place/.venv" ]; do
    case $place in '' | "$TOW_WORKDIR" | "$HOME") return 1 ;; esac
    place=${place%/*}
  done
}
system=
case $1:${UV_SYSTEM_PYTHON:-} in pip:1 | pip:[Tt]rue | pip:yes) system=1 ;; esac
case " $* " in *' pip '*' --system '* | *' pip '*'--system ') [ "$1" = run ] || system=1 ;; esac
if [ -n "${CONDA_PREFIX:-}" ] && [ "${CONDA_DEFAULT_ENV:-}" != base ]; then
  [ "${VIRTUAL_ENV:-}" != "$TOW_PYTHON" ] || unset VIRTUAL_ENV
elif [ -n "$system" ]; then
  for word; do shift && { [ "$word" = --system ] || set -- "$@" "$word"; }; done
  export VIRTUAL_ENV="$TOW_PYTHON" UV_SYSTEM_PYTHON=0
elif [ "${VIRTUAL_ENV:-}" = "$TOW_PYTHON" ] && { has_own_venv || { [ "$1" != pip ] && [ -e pyproject.toml ]; }; }; then
  unset VIRTUAL_ENV
fi
exec "$real" "$@"

# shellcheck shell=bash
# list_tools: prints those of the programs that tasks count on which this user can use here.
list_tools() {
  local name
  for name in conda mamba git rclone; do ! command -v "$name" >/dev/null || echo "$name"; done
  [[ ! -x ${CONDA_EXE:-} ]] || echo conda
  [[ ${MAMBA_EXE:-} != */mamba ]] || echo mamba
  # Towline gets it with pip.
  ! command -v uv python3 >/dev/null || echo uv
  # Trying sudo would be reported to the admins, so the groups must tell.
  if command -v sudo >/dev/null && [[ " $(id -Gn 2>/dev/null) " =~ \ (root|sudo|wheel|admin)\  ]]; then name=sudo && echo sudo; fi
  ! { command -v apt-get >/dev/null && [[ $UID == 0 || $name == sudo ]]; } || echo apt
  ! { command -v docker >/dev/null && { [[ -w /var/run/docker.sock || -n ${DOCKER_HOST:-} ]] || command -v podman >/dev/null; }; } || echo docker
  ! { command -v fusermount3 fusermount >/dev/null && true <>/dev/fuse; } 2>/dev/null || echo fuse
}

# shellcheck shell=bash
# Apptainer: the image is unpacked on each node's own disk, and each rank runs in that directory. The worker
# stays outside, since `setup` and `run` may need different ways of being root.
image_kind=sif

can_import() {
  export TOW_APPTAINER=apptainer
  command -v apptainer >/dev/null || ! command -v singularity >/dev/null || TOW_APPTAINER=singularity
  command -v "$TOW_APPTAINER" >/dev/null
}

import_image() {
  log_in
  export "${TOW_APPTAINER^^}_TMPDIR=${APPTAINER_TMPDIR:-${SINGULARITY_TMPDIR:-$run}}"
  "$TOW_APPTAINER" build --disable-cache "$1" "$image"
}

log_in() {
  local prefix=${TOW_APPTAINER^^}_DOCKER
  [[ -z $registry ]] || export "${prefix}_USERNAME=$SKYPILOT_DOCKER_USERNAME" "${prefix}_PASSWORD=$SKYPILOT_DOCKER_PASSWORD"
}

before_start() {
  can_import
  [[ -z $noexec ]] || { echo "tow: programs cannot run in ${run%/*}, where Apptainer unpacks the image; choose another directory with the setting \`tmpdir\`" >&2 && give_up; }
  [[ $image == /* ]] || log_in
  # Root in the container cannot give files away on shared storage.
  export TAR_OPTIONS=${TAR_OPTIONS:---no-same-owner}
}

after_start() { :; }

group_nodes() { all_in_one_group; }

worker_command() {
  unset {APPTAINER,SINGULARITY}_DOCKER_{USERNAME,PASSWORD}
  command=(bash)
}

# Leaves the container's files in $box/root, and the command that enters it in $box/enter.
unpack() {
  local root=$box/root mount from to line flags targets=() files=(/etc/{hosts,localtime,resolv.conf,passwd,group})
  local entry=("$TOW_APPTAINER" --silent exec --writable --no-eval --pwd /) as_root=() installing=() before=()
  env "${TOW_APPTAINER^^}_TMPDIR=$box" "$TOW_APPTAINER" --silent build --disable-cache --fix-perms --sandbox "$root" "$image" || return
  # An image that enroot made has its variables here.
  if [[ $image == *.sqsh && -f $root/etc/environment ]]; then
    while IFS= read -r line; do
      [[ ! $line =~ ^([A-Za-z_][A-Za-z0-9_]*)=\"?(.*[^\"])?\"?$ ]] ||
        printf "export %s='%s'\n" "${BASH_REMATCH[1]}" "${BASH_REMATCH[2]//\'/\'\\\'\'}"
    done <"$root/etc/environment" >"$root/.singularity.d/env/10-enroot.sh"
  fi

  # A writable container gets no mount point made for it, not even for the site's own binds.
  mounts+=("$box/door:/.towline/$SLURMD_NODENAME/door")
  while read -r mount; do
    IFS=: read -r from to _ <<<"$mount"
    [[ -n $from ]] || continue
    if [[ -d $from ]]; then targets+=("${to:-$from}"); else files+=("${to:-$from}"); fi
  done < <(
    printf '%s\n' "${mounts[@]}"
    tr , '\n' <<<"${APPTAINER_BIND:-},${APPTAINER_BINDPATH:-},${SINGULARITY_BIND:-},${SINGULARITY_BINDPATH:-}"
    sed -n 's/^ *bind path *= *//p' "$("$TOW_APPTAINER" buildcfg | sed -n 's/^[A-Z]*_CONF_FILE=//p')"
  )
  for mount in "${mounts[@]}"; do
    [[ -e ${mount%%:*} ]] || { echo "a mount's source path does not exist: ${mount%%:*}" && return 1; }
  done

  # The first way of being root that works here. With no subordinate ids, Apptainer's own way
  # leaves a process in front that dies at TERM. Only setup uses the slow `fakeroot` library.
  local unbound=(env -u APPTAINER_BIND -u APPTAINER_BINDPATH -u SINGULARITY_BIND -u SINGULARITY_BINDPATH)
  local plain=("${entry[@]}" --no-mount 'home,cwd,tmp,hostfs,bind-paths') bare ways=(--userns) mapped=--ignore-subuid
  ! grep -qsE "^($(id -un)|$UID):" /etc/subuid || ways=('--fakeroot --ignore-fakeroot-command' --userns)
  for flags in "${ways[@]}" '--fakeroot --ignore-fakeroot-command --ignore-subuid' --fakeroot; do
    read -ra as_root <<<"$flags"
    before=()
    [[ $flags != --userns ]] || before=(unshare --user --map-root-user)
    bare=("${unbound[@]}" "${before[@]}" "${plain[@]}" "${as_root[@]}")
    ! "${bare[@]}" "$root" sh -c : 2>>"$box/tries" || break
  done
  printf '%q ' "${bare[@]}" >"$box/as-root"
  if [[ $flags == --userns || $flags == *"$mapped" ]] && "${unbound[@]}" "${plain[@]}" --fakeroot "$mapped" "$root" sh -c : 2>/dev/null; then
    installing=(--fakeroot "$mapped")
  fi

  if ((gpus_per_node)) && command -v nvidia-smi >/dev/null; then
    entry+=(--nv)
    add_driver_files
  elif ((gpus_per_node)) && [[ -e /dev/kfd ]]; then
    entry+=(--rocm)
    for line in rocm-smi rocminfo; do ! command -v "$line" >/dev/null || files+=("/usr/bin/$line"); done
  fi
  # From inside, so that the image's own links lead where they should. apt cannot drop to its own user.
  # shellcheck disable=SC2016
  "${bare[@]}" "$root" sh -c '
    [ ! -d /etc/apt/apt.conf.d ] || echo "APT::Sandbox::User \"root\";" >/etc/apt/apt.conf.d/99-towline
    while [ "$1" != -- ]; do mkdir -p "$1" || exit; shift; done
    shift
    for file; do [ -e "$file" ] || { mkdir -p "${file%/*}/" && true >>"$file"; } 2>/dev/null; done; true' \
    - /root /tmp /var/tmp "${targets[@]}" -- "${files[@]}" || { cat "$box/tries"; return 1; }

  entry+=(--no-mount 'home,cwd,tmp,hostfs')
  for mount in "${mounts[@]}"; do entry+=(--bind "$mount"); done
  # shellcheck disable=SC2016
  {
    ((${#installing[@]} == 0)) || echo "[[ \$TOW_PHASE != setup ]] || exec$(printf ' %q' "${entry[@]}" "${installing[@]}" "$root")" '"$@"'
    echo "exec$(printf ' %q' "${before[@]}" "${entry[@]}" "${as_root[@]}" "$root")" '"$@"'
  } >"$box/enter"
}

# What --nv brings besides libraries needs a mount point too: the driver's programs, and the files
# by which EGL and Vulkan find it. Its list lacks where NVIDIA's own installer puts Vulkan's.
add_driver_files() {
  local name listed
  listed=$(grep -hvE '^\s*(#|$)|\.so' "$("$TOW_APPTAINER" buildcfg | sed -n 's/^[A-Z]*_CONFDIR=//p')/nvliblist.conf")
  for name in nvidia-{smi,debugdump,cuda-mps-control,cuda-mps-server} $listed; do
    if [[ $name == /* ]]; then
      [[ ! -e $name ]] || files+=("$name")
    elif command -v "$name" >/dev/null; then
      files+=("/usr/bin/$name")
    fi
  done
  for name in /{etc,usr/share}/vulkan/{icd.d/nvidia_icd,implicit_layer.d/nvidia_layers}.json /usr/share/glvnd/egl_vendor.d/10_nvidia.json; do
    [[ -e $name && $listed != *"$name"* ]] || continue
    files+=("$name")
    mounts+=("$name:$name:ro")
  done
}

remove_container() {
  # Files that went to a subordinate id can be taken back only from inside.
  if [[ -s $box/as-root && -n $(find "$box/root" ! -user "$UID" -print -quit 2>/dev/null) ]]; then
    eval "$(<"$box/as-root")" '--bind "$box/root:/tmp" "$box/root" chown -hR 0:0 /tmp'
  fi
  rm -rf --one-file-system "$box" 2>/dev/null || { find "$box" -xdev -type d -exec chmod u+rwx {} \; ; rm -rf --one-file-system "$box"; }
}

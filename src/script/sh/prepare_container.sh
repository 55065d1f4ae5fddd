#!/bin/sh
# Runs in a container before its first job. It gives it a `sudo`, a `uv`, Ray's scripts, and the logins that $TOW_LOGINS lists.
command -v cat >/dev/null || { echo 'the image has no cat, which writes the logs' >&2 && exit 1; }
for directory in /usr/local/bin /usr/bin /bin; do
  case :$PATH: in *:$directory:*) ;; *) continue ;; esac
  # The user is root already, and a real sudo would reset PATH.
  # shellcheck disable=SC2016
  { rm -f "$directory/sudo" && echo '#!/bin/sh
while [ $# -gt 0 ]; do
  case $1 in
    -u | -g | -p | --user | --group) shift ;;
    -v | -k | -K) [ $# -gt 1 ] || exit 0 ;;
    --) shift; break ;;
    -*) ;;
    *) break ;;
  esac
  shift
done
[ $# -gt 0 ] || set -- "$(command -v bash || echo sh)"
exec env "$@"' >"$directory/sudo" && chmod 755 "$directory/sudo"; } 2>/dev/null && break
done
# Last on PATH, so that one which the task installs comes first.
if ! command -v uv && command -v python3 && { command -v pip || command -v pip3; }; then
  for name in uv uvx; do cp "$TOW_HOLD/uv.sh" "/bin/$name" && chmod 755 "/bin/$name"; done
fi >/dev/null 2>&1
if [ ! -e /root/sky_templates/ray ] && mkdir -p /root/sky_templates/ray; then
  cp "$TOW_HOLD/ray.sh" /root/sky_templates/ray/start_cluster && cd /root/sky_templates/ray && chmod 755 start_cluster && ln -s start_cluster stop_cluster
fi 2>/dev/null

# The image's own files stand. A line of a setting that names a path is about the host.
printf %s "${TOW_LOGINS:-}" | while IFS= read -r own && IFS= read -r original; do
  { [ ! -e "/root/$own" ] && [ -f "$original" ] && umask 077 && mkdir -p "/root/$(dirname "$own")"; } || continue
  case $own in
    *gitconfig* | */git/config | *pip.conf | *uv.toml | *condarc | .mambarc | .npmrc | .curlrc | .wgetrc)
      grep -vE '(^|=|: |- ) *["!]?/[A-Za-z]' "$original"
      ;;
    *) cat "$original" ;;
  esac >"/root/$own"
done 2>/dev/null
exit 0

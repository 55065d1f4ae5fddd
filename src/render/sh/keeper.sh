#!/bin/sh
# A container's first process, which gives it a `sudo` and then keeps it alive.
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
echo tow ready
while sleep 86400; do :; done

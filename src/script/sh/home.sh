# shellcheck shell=bash
# The private home of tasks on the host: what it shares with the real one, and its copies of logins.
prepare_home() {
  local path own
  [[ -n $TOW_PRIVATE_HOME ]] || return 0
  [[ -e $TOW_PRIVATE_HOME/.cache ]] || { { [[ -d $HOME/.cache ]] || mkdir -p "$HOME/.cache"; } && ln -sfn "$HOME/.cache" "$TOW_PRIVATE_HOME/.cache"; }
  # What the user has installed can be used by name.
  for path in "$HOME"/.{conda/{envs/*,pkgs},local/share/{mamba/envs/*,uv/python/*},rustup/toolchains/*}; do
    own=$TOW_PRIVATE_HOME/${path#"$HOME"/}
    [[ ! -d $path || -e $own ]] || { mkdir -p "${own%/*}" && ln -sfn "$path" "$own"; }
  done
  for path in "$HOME"/.local/lib/python*/site-packages; do
    own=$TOW_PRIVATE_HOME/${path#"$HOME"/}
    [[ ! -d $path || -e $own/real-home.pth ]] || { mkdir -p "$own" &&
      echo "import os, site; 'TOW_REAL_HOME' in os.environ and site.addsitedir(os.environ['TOW_REAL_HOME'] + '${path#"$HOME"}')" >"$own/real-home.pth"; }
  done
  # enter.sh knows this line by its variable.
  # shellcheck disable=SC2016
  [[ ! -f $HOME/.bashrc || -e $TOW_PRIVATE_HOME/.bashrc ]] ||
    echo '[ -n "${TOW_ENTERING:-}" ] || HOME=$TOW_REAL_HOME . "$TOW_REAL_HOME/.bashrc"' >"$TOW_PRIVATE_HOME/.bashrc"
  copy_logins
}

# is_copy PATH: whether it is as copy_logins left it. Copies have the time of $dir/.logins.
is_copy() { [[ -f $1 && ! -L $1 && -e $dir/.logins && ! $1 -nt $dir/.logins && ! $1 -ot $dir/.logins ]]; }

# Brings the copies up to date, but for those that a task or a file mount has replaced.
copy_logins() {
  local index own logins originals copies=() stale=()
  [[ -n $TOW_PRIVATE_HOME ]] || return 0
  find_logins
  for index in "${!logins[@]}"; do
    own=$TOW_PRIVATE_HOME/${logins[index]}
    [[ ! -e $own && ! -L $own ]] || is_copy "$own" || continue
    copies+=("$own")
    [[ -e $own && ! ${originals[index]} -nt $dir/.logins ]] || stale+=("$index")
  done
  ((${#stale[@]})) || return 0
  for index in "${stale[@]}"; do copy_login "${originals[index]}" "$TOW_PRIVATE_HOME/${logins[index]}"; done
  # In the past, so that a change in this same second shows.
  touch -d '2 seconds ago' "$dir/.logins" && touch -c -r "$dir/.logins" "${copies[@]}"
}

# copy_login ORIGINAL COPY: a path in a setting goes on meaning the real home.
copy_login() {
  local text form
  install -D -m 600 "$1" "$2" || return
  case $2 in *gitconfig* | */git/config | *pip.conf | *uv.toml | *condarc | */.mambarc | */.npmrc | */kube/config) ;; *) return 0 ;; esac
  text=$(<"$2")
  # shellcheck disable=SC2016,SC2088
  for form in '~/' '$HOME/' '${HOME}/'; do text=${text//"$form"/"$HOME"/}; done
  printf '%s\n' "$text" >"$2"
}

remove_logins() {
  local index own logins originals copies=()
  [[ -n $TOW_PRIVATE_HOME && -e $dir/.logins ]] || return 0
  find_logins
  for index in "${!logins[@]}"; do
    own=$TOW_PRIVATE_HOME/${logins[index]}
    ! is_copy "$own" || [[ $own -ef ${originals[index]} ]] || copies+=("$own")
  done
  rm -f "${copies[@]}" "$dir/.logins"
}

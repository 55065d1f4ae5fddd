# shellcheck shell=bash
# choose_tool URL: sets `tool` to the site's own program for that store, or fails.
choose_tool() {
  local scheme=${1%%://*} candidates
  # A remote that the user has set up under the scheme's name knows best.
  if [[ $'\n'$(rclone listremotes 2>/dev/null) == *$'\n'"$scheme:"* ]]; then
    tool=remote
    return
  fi
  case $scheme in
    s3) candidates='aws rclone' ;;
    gs) candidates='gsutil rclone' ;;
    r2 | cw | nebius) candidates=aws ;;
    http | https) candidates=curl ;;
  esac
  for tool in $candidates; do
    command -v "$tool" >/dev/null && return
  done
  echo "$1 needs ${candidates:+${candidates// /, }, or }an rclone remote named $scheme" >&2
  return 1
}

# copy URL DESTINATION: an object becomes a file, and a prefix a directory. Nothing is deleted.
copy() {
  local scheme=${1%%://*} path=${1#*://} profile=()
  choose_tool "$1" && mkdir -p "${2%/*}" || return
  case $tool in
    remote) rclone copyto "$scheme:$path" "$2" ;;
    rclone) rclone copyto ":${scheme/gs/gcs},env_auth=true:$path" "$2" ;;
    curl) curl --fail --silent --show-error --location --output "$2" --url "$1" ;;
    gsutil)
      if [[ $path == */?* ]] && gsutil -q stat "$1"; then
        gsutil -q cp "$1" "$2"
      else
        mkdir -p "$2" && gsutil -q -m rsync -r "$1" "$2"
      fi
      ;;
    aws)
      [[ $scheme == s3 ]] || profile=(--profile "$scheme")
      # `sync` of a prefix that does not exist succeeds, so it is listed first.
      if aws "${profile[@]}" s3 ls "s3://${path%/}/" &>/dev/null; then
        mkdir -p "$2" && aws "${profile[@]}" s3 sync --only-show-errors "s3://$path" "$2"
      else
        aws "${profile[@]}" s3 cp --only-show-errors "s3://$path" "$2"
      fi
      ;;
  esac >&2
}

# shellcheck shell=bash
# Reaching a bucket with the site's own tools and credentials, on a login node or a compute node.

has_remote() { [[ $'\n'$(rclone listremotes 2>/dev/null) == *$'\n'"$1:"* ]]; }

# A task may name a file of credentials that it sends itself, and that is not on this host.
use_own_files() {
  local name
  for name in AWS_SHARED_CREDENTIALS_FILE AWS_CONFIG_FILE GOOGLE_APPLICATION_CREDENTIALS RCLONE_CONFIG; do
    [[ ${!name:-} != \~/* ]] || export "$name=$HOME/${!name#??}"
    [[ -e ${!name:-} ]] || unset "$name"
  done
}

# find_endpoint PROFILE: the address of an S3 server other than Amazon's. Older versions of rclone do not look for it.
find_endpoint() {
  sed -nE "/^\[(profile +)?${1//[^A-Za-z0-9_-]/.}\]/,/^\[/s/^\s*endpoint_url\s*=\s*(\S+).*/\1/p" "${AWS_CONFIG_FILE:-$HOME/.aws/config}" 2>/dev/null | head -n 1
}

# name_remote URL: sets `remote` to rclone's name for it, and `anonymous` to that for a public bucket; or says what is missing.
name_remote() {
  local scheme=${1%%://*} path=${1#*://} endpoint='' form=provider=AWS
  use_own_files
  remote='' anonymous=''
  # A remote that the user has set up under the scheme's name knows best.
  ! has_remote "$scheme" || { remote=$scheme:$path && return; }
  case $scheme in
    s3) endpoint=${RCLONE_S3_ENDPOINT:-${AWS_ENDPOINT_URL_S3:-${AWS_ENDPOINT_URL:-$(find_endpoint "${AWS_PROFILE:-default}")}}} ;;
    r2 | cw | nebius) endpoint=$(find_endpoint "$scheme") ;;
  esac
  [[ $scheme != cw ]] || endpoint=${endpoint:-https://cwobject.com}
  [[ -z $endpoint ]] || form="provider=${RCLONE_S3_PROVIDER:-Other},endpoint='${endpoint//\'/}'"
  # Credentials for one prefix may not look at the bucket itself.
  form+=,no_check_bucket=true
  [[ $scheme != cw ]] || form+=,force_path_style=false
  case $scheme:$endpoint in
    s3:*) remote=":s3,env_auth=true,$form:$path" anonymous=":s3,$form:$path" ;;
    *:?*) remote=":s3,env_auth=true,profile=$scheme,$form:$path" ;;
    gs:) remote=":gcs,env_auth=true,bucket_policy_only=true:$path" anonymous=":gcs,anonymous=true:$path" ;;
    https:) [[ ! $path =~ ^([a-z0-9]+)\.blob\.core\.windows\.net/(.+)$ ]] || remote=":azureblob,env_auth=true,account=${BASH_REMATCH[1]}:${BASH_REMATCH[2]}" ;;
  esac
  [[ -n $remote ]] || { echo "$1 needs an rclone remote named $scheme" >&2 && return 1; }
}

# reach_bucket URL: sets `remote` to a name under which rclone can list it, or says why there is none. A mount would
# succeed either way, and fail only when it is used.
reach_bucket() {
  local anonymous complaint
  name_remote "$1" || return
  if ! complaint=$(list_remote "$remote"); then
    { [[ -n $anonymous ]] && list_remote "$anonymous" >/dev/null && remote=$anonymous; } ||
      { sed -E 's/^[0-9/]+ [0-9:]+ //' <<<"$complaint" | grep -v ERROR | tail -n 3 >&2; return 1; }
  fi
  [[ $1 != *://*/?* ]] || ! ask_rclone lsjson --stat "$remote" 2>/dev/null | grep -qE '"IsDir": *false' ||
    { echo "it is one object, which only \`mode: COPY\` can fetch" >&2 && return 1; }
}

ask_rclone() { timeout 40 rclone --quiet --retries 1 --low-level-retries 1 --contimeout 10s --timeout 10s "$@" </dev/null; }

# A listing that takes long is that of a large bucket.
list_remote() { { ask_rclone lsf "$1" >/dev/null; } 2>&1 || (($? == 124)); }

# choose_tool URL: sets `tool` to the site's own program for that store, or fails.
choose_tool() {
  local scheme=${1%%://*} candidates
  use_own_files
  case $scheme in
    s3) candidates='aws rclone' ;;
    gs) candidates='gsutil rclone' ;;
    r2 | cw | nebius) candidates=aws ;;
    http | https) candidates=curl ;;
  esac
  ! has_remote "$scheme" || candidates=rclone
  for tool in $candidates; do
    command -v "$tool" >/dev/null && return
  done
  echo "$1 needs ${candidates:+${candidates// /, }, or }an rclone remote named $scheme" >&2
  return 1
}

# aws_s3 URL ARGUMENT...
aws_s3() {
  if [[ $1 == s3://* ]]; then aws s3 "${@:2}"; else aws --profile "${1%%://*}" s3 "${@:2}"; fi
}

# copy URL DESTINATION: an object becomes a file, and a prefix a directory. Nothing is deleted.
copy() {
  local path=${1#*://} remote anonymous
  choose_tool "$1" && mkdir -p "${2%/*}" || return
  case $tool in
    rclone) name_remote "$1" && rclone copyto "$remote" "$2" ;;
    curl) curl --fail --silent --show-error --location --output "$2" --url "$1" ;;
    gsutil) if [[ $path == */?* ]] && gsutil -q stat "$1"; then gsutil -q cp "$1" "$2"; else copy_directory "$@"; fi ;;
    # `sync` of a prefix that does not exist succeeds, so it is listed first.
    aws) if aws_s3 "$1" ls "s3://${path%/}/" &>/dev/null; then copy_directory "$@"; else aws_s3 "$1" cp --only-show-errors "s3://$path" "$2"; fi ;;
  esac >&2
}

# copy_directory URL DESTINATION: the prefix may be empty.
copy_directory() {
  local remote
  choose_tool "$1" && mkdir -p "$2" || return
  case $tool in
    gsutil) gsutil -q -m rsync -r "$1" "$2" ;;
    aws) aws_s3 "$1" sync --only-show-errors "s3://${1#*://}" "$2" ;;
    *) reach_bucket "$1" && rclone copy --quiet "$remote" "$2" ;;
  esac </dev/null >&2
}

# upload_directory DIRECTORY URL: every file, following links.
upload_directory() {
  local remote anonymous
  choose_tool "$2" || return
  case $tool in
    gsutil) gsutil -q -m rsync -c -r "$1" "$2" ;;
    aws) aws_s3 "$2" cp --recursive --only-show-errors "$1" "s3://${2#*://}" ;;
    *) name_remote "$2" && rclone copy --quiet --low-level-retries 3 --copy-links --no-traverse --ignore-times "$1" "$remote" ;;
  esac </dev/null >&2
}

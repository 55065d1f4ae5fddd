# shellcheck shell=bash
# clone URL REF: brings the current directory to REF, or to the default branch, keeping whatever
# jobs wrote there. Prints the kind of ref, its name and the commit.
clone() {
  local url=$1 ref=$2 kind=commit commit
  export GIT_TERMINAL_PROMPT=0 GIT_SSH_COMMAND=${GIT_SSH_COMMAND:-ssh -o BatchMode=yes}
  if [[ -n ${TOW_GIT_PASSWORD:-} ]]; then
    # shellcheck disable=SC2016
    git() {
      command git -c credential.helper= -c "credential.$TOW_GIT_ORIGIN.helper="'!f() { echo "username=$TOW_GIT_USER"; echo "password=$TOW_GIT_PASSWORD"; }; f' "$@"
    }
  fi
  [[ -d .git ]] || git init --quiet 2>/dev/null || git init || return
  git config remote.origin.url "$url" && git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*' || return
  git fetch --quiet --force --prune --tags origin || return
  if [[ -z $ref ]]; then
    git remote set-head origin --auto >/dev/null && ref=$(git symbolic-ref refs/remotes/origin/HEAD) || return
    ref=${ref#refs/remotes/origin/}
  fi
  if commit=$(git rev-parse --quiet --verify "refs/remotes/origin/$ref^{commit}"); then
    kind=branch
  elif commit=$(git rev-parse --quiet --verify "refs/tags/$ref^{commit}"); then
    kind=tag
  elif [[ $ref == -* ]] || ! commit=$(git rev-parse --quiet --verify "$ref^{commit}"); then
    git fetch --quiet -- origin "$ref" && commit=$(git rev-parse FETCH_HEAD) || return
  fi
  keep_detached_commit "$commit" && git checkout --quiet --detach "$commit" && git config towline.commit "$commit" || return
  # A branch on which a job has committed is left as it is.
  if [[ $kind == branch ]] && git fetch --quiet . "$commit:refs/heads/$ref" 2>/dev/null; then
    git checkout --quiet "$ref" -- || return
  fi
  [[ ! -f .gitmodules ]] || git submodule --quiet update --init --recursive || return
  section result
  echo "$kind $ref $commit"
}

# keep_detached_commit NEXT: gives a branch to what a job has committed on none, and prints its name.
keep_detached_commit() {
  local own
  own=$(git rev-list --max-count=1 HEAD --not "$1" --branches --tags --remotes 2>/dev/null)
  [[ -n $own && $own != "$(git config towline.commit)" ]] || return 0
  git branch "cluster-HEAD-${own:0:7}" "$own" && section kept && echo "cluster-HEAD-${own:0:7}"
}

# shellcheck shell=bash
# Looking at shared storage so that a failure is never taken for an answer.

# is_absent PATH: only if the file system itself says so. `[[ -e ]]` is false for any error.
is_absent() { [[ $(LC_ALL=C stat -- "$1" 2>&1) == *'No such file or directory' ]]; }

# read_optional FILE: prints it, or nothing if it is absent. Fails if it cannot be read.
read_optional() { cat -- "$1" 2>/dev/null || is_absent "$1" || cat -- "$1"; }

# drop_links HOLD: removes the links to stores and buckets that its jobs have made in their home, which a later task must not follow.
drop_links() {
  local path
  [[ -e $1/links ]] || return 0
  while IFS= read -r path; do [[ ! -L $path ]] || rm -f "$path"; done <"$1/links"
  rm -f "$1/links"
}

# can_list DIRECTORY: whether a glob that matched nothing in it has told the truth.
can_list() { ls -f -- "$1/" >/dev/null; }

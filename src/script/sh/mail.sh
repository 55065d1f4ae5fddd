# shellcheck shell=bash
# mail_news ADDRESS TEXT SBATCH_OPTION...: Slurm mails only of jobs. So one is made that has the text as its name, and
# is ended before it can run. The options are those of a job that the site has taken.
mail_news() (
  trap '' HUP PIPE TERM
  options=()
  for option in "${@:3}"; do [[ $option == --array* || $option == --dependency* ]] || options+=("$option"); done
  id=$(timeout 30 sbatch --parsable "${options[@]}" --hold --job-name="$2. This notice:" --mail-user="$1" --mail-type=END \
    --output=/dev/null --wrap=true | grep -oE '^[0-9]+(;|$)' | tail -n 1)
  [[ -n $id ]] && scancel "${id%;}"
)

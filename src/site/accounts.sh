# shellcheck shell=bash
# show_accounts CLUSTER ASSOCIATION_FORMAT QOS_FORMAT: the sections `user` with the default account,
# `associations` with the user's and every account's own, `qos`, and then `whole` if all were read.
show_accounts() {
  local user descriptor text
  user=$(id -un)
  # Each waits for the database, so they wait together.
  exec 4< <(ask_database user "$user" cluster="$1" format=DefaultAccount) 5< <(ask_database qos format="$3") \
    6< <(ask_database assoc cluster="$1" user="$user" format="$2") 7< <(ask_database assoc cluster="$1" user= format="$2")
  for descriptor in 4:user 5:qos 6:associations 7:; do
    IFS= read -r -d '' -u "${descriptor%:*}" text || return
    [[ $descriptor == *: ]] || section "${descriptor#*:}"
    printf %s "$text"
  done
  section whole
}

# A NUL ends an answer that is complete.
ask_database() { timeout 5 sacctmgr --noheader --parsable2 show "$@" 2>/dev/null && printf '\0'; }

# show_filtered SBATCH_ARGUMENT...: PARTITION|ACCOUNT|QOS of a job that never runs.
show_filtered() {
  local id
  trap '' HUP PIPE
  id=$(sbatch --parsable "$@" --hold --mail-type=NONE --output=/dev/null --wrap=true | grep -oE '^[0-9]+(;|$)' | tail -n 1)
  [[ -n $id ]] || return
  squeue --noheader --jobs="${id%;}" --format='%P|%a|%q'
  scancel "${id%;}"
}

# show_grace ID: when the job was preempted, and the grace periods of its QOS and its partition.
show_grace() {
  local preempted qos partition
  IFS='|' read -r preempted qos partition < <(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$1" --Format='PreemptTime:0|,QOS:0|,Partition:0')
  echo "$preempted"
  section qos
  ask_database qos name="$qos" format=GraceTime | tr -d '\0'
  section partition
  scontrol --oneliner show partition "$partition" | sed -n 's/.* GraceTime=\([0-9]*\).*/\1/p'
}

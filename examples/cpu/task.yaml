# tow launch -c cpu task.yaml
resources:
  cpus: 2
  memory: 2
  autostop: 10m
run: echo "$(hostname) has given me $SLURM_JOB_CPUS_PER_NODE CPUs"

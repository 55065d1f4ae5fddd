# tow jobs launch task.yaml
# The site needs Open MPI. If that is a module, load it at the top of `run`.
name: mpi
num_nodes: 2
workdir: .
resources:
  cpus: 2
# mpirun and srun reach the other node by themselves.
run_on: head
run: |
  set -e
  mpicc -o hello hello.c
  mpirun ./hello
  mpirun --map-by ppr:2:node --oversubscribe ./hello
  srun --mpi=pmix --ntasks-per-node=2 ./hello

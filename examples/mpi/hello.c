#include <mpi.h>
#include <stdio.h>

int main(void) {
  int rank, size, sum;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  printf("rank %d of %d: the ranks add up to %d\n", rank, size, sum);
  return MPI_Finalize();
}

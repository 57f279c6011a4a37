// Starts MPI before OpenSHMEM, after it, or never, as its argument says.
#include <mpi.h>
#include <shmem.h>
#include <string.h>

int main(int count, char** arguments) {
  int ranks = 0;
  if (!strcmp(arguments[1], "before")) MPI_Init(&count, &arguments);
  shmem_init();
  if (!strcmp(arguments[1], "after")) MPI_Init(&count, &arguments);
  shmem_barrier_all();
  const int pes = shmem_n_pes();
  shmem_finalize();
  if (!strcmp(arguments[1], "never")) return pes != 2;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  MPI_Finalize();
  return ranks != pes;
}

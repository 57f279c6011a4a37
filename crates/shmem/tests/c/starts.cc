// Two forked PEs start from a unique id, and again from an MPI communicator.
#include <nvshmemx.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rocshmem/rocshmem.hpp>

#include "expect.h"

static int rank, sockets[2];

// As much of MPICH's binary interface as a start needs. Its communicator numbers the processes in reverse.
using MPI_Comm = int;
constexpr MPI_Comm MPI_COMM_WORLD = 0x44000000;

extern "C" {
int MPIR_Dup_fn;

int MPI_Comm_rank(MPI_Comm comm, int* answer) {
  *answer = 1 - rank;
  return comm != MPI_COMM_WORLD;
}

int MPI_Comm_size(MPI_Comm comm, int* answer) {
  *answer = 2;
  return comm != MPI_COMM_WORLD;
}

int MPI_Bcast(void* data, int count, int type, int root, MPI_Comm comm) {
  const ssize_t moved = 1 - rank == root ? write(sockets[0], data, count) : read(sockets[1], data, count);
  return moved != count || type != 0x4c00010d || comm != MPI_COMM_WORLD;
}
}

static void expect_job(int pe) {
  EXPECT(nvshmem_my_pe() == pe && nvshmem_n_pes() == 2);
  int* word = static_cast<int*>(nvshmem_calloc(1, sizeof(int)));
  nvshmem_int_p(word, 10 + pe, 1 - pe);
  nvshmem_barrier_all();
  EXPECT(nvshmem_int_g(word, pe) == 11 - pe);
  nvshmem_finalize();
  EXPECT(nvshmemx_init_status() == NVSHMEM_STATUS_NOT_INITIALIZED);
}

int main() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  EXPECT(!nvshmemx_get_uniqueid(&id) && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
  rank = fork() == 0;
  EXPECT(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == NVSHMEMX_ERROR_INVALID_VALUE);
  nvshmemx_set_attr_uniqueid_args(rank, 2, &id, &attributes);
  EXPECT(!nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes));
  expect_job(rank);

  rocshmem::rocshmem_init(MPI_COMM_WORLD);
  expect_job(1 - rank);
  int status = 0;
  EXPECT(rank == 1 || (wait(&status) > 0 && status == 0));
}

// Reaches variables and constants wherever the linker has put them, forks, and uses the heap.
#include <pthread.h>
#include <shmem.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static long plain = 7, unset, large[1 << 17] = {1};
static const long constants[1 << 14] = {3};
static const long* const relocated[] = {constants};
static long apart __attribute__((section(".apart"))) = 9;
static const long between __attribute__((section(".between"))) = 11;
static int is_child;

static void note_child(void) { is_child = 1; }

int main(void) {
  pthread_atfork(NULL, NULL, note_child);
  shmem_init();
  const int me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
  long* const places[] = {&plain, &unset, &large[(1 << 17) - 1], &apart, shmem_calloc(1 << 20, 1)};
  const long* pointer = NULL;
  EXPECT(shmem_long_g(&apart, next) == 9 && shmem_long_g(large, next) == 1);
  EXPECT(shmem_long_g(constants, next) == 3 && shmem_long_g(&between, next) == 11);
  shmem_getmem(&pointer, relocated, sizeof pointer, next);
  EXPECT(pointer != NULL && !shmem_ptr(&between, next));
  shmem_barrier_all();
  for (int index = 0; index < 5; index++) shmem_long_p(places[index], 100 * index + me, next);
  shmem_barrier_all();

  int status = -1;
  const pid_t child = fork();
  for (int index = 0; index < 5; index++) EXPECT(*places[index] == 100 * index + previous);
  if (child == 0) {
    plain = apart = -1;
    _exit(!is_child);
  }
  waitpid(child, &status, 0);
  EXPECT(status == 0 && !is_child && plain == previous && apart == 300 + previous);
  // The default heap leaves the program room of its own.
  void* volatile own = malloc(256 << 20);
  EXPECT(own != NULL);
  free(own);
  shmem_finalize();
  return 0;
}

// Ends a job in the way that its argument names. PE 1 is at fault, while PE 0 goes on for ever.
#include <shmem.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int count, char** arguments) {
  static int word;
  int on_stack = 0;
#define IS(name) (count > 1 && !strcmp(arguments[1], name))
  if (IS("early")) shmem_barrier_all();
  shmem_init();
  const int me = shmem_my_pe();
  printf("PE %d is process %d\n", me, (int)getpid());
  shmem_barrier_all();
  if (IS("sizes")) shmem_malloc(8 << me);
  if (IS("missed") && me == 0) shmem_barrier_all();
  if (me == 1) {
    if (IS("pe")) shmem_int_p(&word, 1, -1);
    if (IS("address")) shmem_int_atomic_inc(&on_stack, 0);
    if (IS("comparison")) shmem_int_wait_until(&word, 17, 0);
    if (IS("deadline")) shmem_int_wait_until(&word, SHMEM_CMP_GT, 4);
    if (IS("free")) shmem_free(&word);
    if (IS("exit 0")) shmem_global_exit(0);
    if (IS("exit 7")) shmem_global_exit(7);
    if (IS("killed")) raise(SIGKILL);
    return IS("fails") ? 3 : 0;
  }
  for (;;) pause();
}

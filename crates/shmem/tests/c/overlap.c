// Three PEs on three pretended machines. PE 0 stops PE 1's process, so any call that waits for PE 1 never
// returns.
#define _DEFAULT_SOURCE
#include <shmem.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "expect.h"

enum { kWords = 1 << 20, kShort = 1000 };

static long source[kWords], fetched[kWords], inbox[kWords], word;
static uint64_t flag;
static int process;

static int is_stopped(int id) {
  char text[256] = "";
  snprintf(text, sizeof text, "/proc/%d/stat", id);
  FILE* file = fopen(text, "r");
  EXPECT(file && fgets(text, sizeof text, file));
  fclose(file);
  return strstr(text, ") T ") != NULL;
}

int main(void) {
  shmem_init();
  const int me = shmem_my_pe();
  for (int index = 0; index < kWords; index++) source[index] = 3L * index + me;
  process = getpid();
  shmem_barrier_all();
  if (me == 0) {
    shmem_ctx_t slow, other;
    EXPECT(!shmem_ctx_create(0, &slow) && !shmem_ctx_create(0, &other));
    const int peer = shmem_int_g(&process, 1);
    kill(peer, SIGSTOP);
    while (!is_stopped(peer)) usleep(1000);
    shmem_ctx_long_get_nbi(slow, fetched + kShort, source + kShort, kWords - kShort, 1);
    for (int index = 0; index < kShort; index++)
      shmem_ctx_long_get_nbi(slow, fetched + index, source + index, 1, 1);
    shmem_ctx_long_put_nbi(slow, inbox, source, kWords / 2, 1);
    shmem_ctx_fence(slow);
    shmem_ctx_long_put_signal_nbi(slow, inbox + kWords / 2, source + kWords / 2, kWords / 2, &flag, 1,
                                  SHMEM_SIGNAL_SET, 1);
    shmem_ctx_long_p(other, &word, 5, 2);
    shmem_ctx_quiet(other);
    shmem_long_atomic_add(&word, 2, 2);
    shmem_quiet();
    EXPECT(shmem_long_g(&word, 2) == 7);
    kill(peer, SIGCONT);
    // The library's thread finishes them, while this one makes no call.
    while (!__atomic_load_n(&word, __ATOMIC_ACQUIRE)) usleep(1000);
    shmem_ctx_quiet(slow);
    for (int index = 0; index < kWords; index++) EXPECT(fetched[index] == 3L * index + 1);
    // More of them than can wait at once.
    for (int index = 0; index < 20 * kShort; index++)
      shmem_long_get_nbi(fetched + index, source + index, 1, 2);
    shmem_quiet();
    for (int index = 0; index < 20 * kShort; index++) EXPECT(fetched[index] == 3L * index + 2);
  } else if (me == 1) {
    shmem_signal_wait_until(&flag, SHMEM_CMP_EQ, 1);
    for (int index = 0; index < kWords; index++) EXPECT(inbox[index] == 3L * index);
    shmem_long_atomic_set(&word, 1, 0);
  }
  shmem_finalize();
  return 0;
}

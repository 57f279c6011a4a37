// Large blocks give their pages back, and their neighbours keep their data.
#define _DEFAULT_SOURCE
#include <shmem.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "expect.h"

enum { kLarge = 40 << 20, kSmall = 1 << 20 };

static size_t resident(const char* block, size_t bytes) {
  static unsigned char states[kLarge / 4096 + 1];
  size_t page = sysconf(_SC_PAGESIZE), lead = (uintptr_t)block % page, total = 0;
  EXPECT(mincore((void*)(block - lead), bytes, states) == 0);
  for (size_t index = 0; index < bytes / page; index++) total += states[index] % 2 * page;
  return total;
}

int main(void) {
  shmem_init();
  for (int shrinks = 0; shrinks < 2; shrinks++) {
    char *before = shmem_malloc(64), *block = shmem_malloc(kLarge), *after = shmem_malloc(64);
    before[63] = after[0] = 1;
    memset(block, 2, kLarge);
    EXPECT(resident(block, kLarge) > kLarge - kSmall);
    char* kept = shmem_realloc(block, shrinks * kSmall);
    EXPECT(resident(block, kLarge) < 2 * kSmall && before[63] == 1 && after[0] == 1);
    for (int index = 0; index < shrinks * kSmall; index++) EXPECT(kept[index] == 2);
    shmem_free(before), shmem_free(kept), shmem_free(after);
  }
  EXPECT(!shmem_malloc((size_t)1 << 50) && !shmem_malloc((size_t)1 << 51));
  shmem_finalize();
  return 0;
}

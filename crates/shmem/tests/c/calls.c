// OpenSHMEM's calls give the right data on any number of PEs, in the places that are easy to get wrong too.
#define _POSIX_C_SOURCE 200809L
#include <complex.h>
#include <pshmem.h>
#include <pthread.h>
#include <shmemx.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

enum { MOST_PES = 8 };
static int me, pes, next, previous;

static void globals_are_symmetric_and_a_child_has_its_own(void) {
  static int initialised = 5;
  static char large[64 << 20];
  static const int constant = 17;
  shmem_int_atomic_add(&initialised, me, next);
  shmem_char_p(&large[sizeof large - 1], 'x', next);
  shmem_barrier_all();
  EXPECT(initialised == 5 + previous && large[sizeof large - 1] == 'x' && shmem_int_g(&constant, next) == 17);
  const int* there = shmem_ptr(&initialised, next);
  EXPECT(!there == (shmem_team_translate_pe(SHMEM_TEAM_WORLD, next, SHMEM_TEAM_SHARED) < 0));
  EXPECT(!there || *there == 5 + me);
  int on_stack = 0, status = -1;
  EXPECT(shmem_addr_accessible(large, next) && !shmem_addr_accessible(&on_stack, next) &&
         !shmem_ptr(&on_stack, 0));
  if (fork() == 0) {
    const int seen = initialised;
    initialised = -1;
    exit(seen != 5 + previous || large[sizeof large - 1] != 'x');
  }
  wait(&status);
  EXPECT(status == 0 && initialised == 5 + previous);
}

#define TRANSFERS(N, T)                                                                            \
  {                                                                                                \
    static T there[12];                                                                            \
    static uint64_t flag;                                                                          \
    T here[4] = {1, 2, 3, (T)me}, back[4] = {0};                                                   \
    shmem_##N##_ibput(there, here, 3, 2, 2, 2, next);                                              \
    shmem_ctx_##N##_iput(SHMEM_CTX_DEFAULT, there + 7, here, -1, 1, 2, next);                      \
    shmem_p(there + 8, (T)9, next);                                                                \
    shmem_fence();                                                                                 \
    shmem_put_signal_nbi(SHMEM_CTX_DEFAULT, there + 9, here, 2, &flag, 3, SHMEM_SIGNAL_ADD, next); \
    EXPECT(shmem_signal_wait_until(&flag, SHMEM_CMP_GT, 0) == 3);                                  \
    const T expected[12] = {1, 2, 0, 3, (T)previous, 0, 2, 1, 9, 1, 2, 0};                         \
    for (int i = 0; i < 12; i++) EXPECT(there[i] == expected[i]);                                  \
    shmem_iget(back, there + 1, 2, 3, 2, next);                                                    \
    EXPECT(back[0] == 2 && back[1] == 0 && back[2] == (T)me && shmem_g(there + 8, next) == 9);     \
  }

#define COUNTERS(N, T)                                                      \
  {                                                                         \
    static T word;                                                          \
    T old = 0;                                                              \
    shmem_atomic_set(&word, (T)5, next);                                    \
    shmem_##N##_inc(&word, next);                                           \
    shmem_atomic_fetch_add_nbi(SHMEM_CTX_DEFAULT, &old, &word, (T)4, next); \
    shmem_quiet();                                                          \
    EXPECT(old == 6 && shmem_##N##_cswap(&word, 3, 1, next) == 10);         \
    EXPECT(shmem_atomic_compare_swap(&word, (T)10, (T) - 2, next) == 10);   \
    shmem_wait_until(&word, SHMEM_CMP_EQ, (T) - 2);                         \
    EXPECT(shmem_test(&word, SHMEM_CMP_LT, (T)1) == ((T) - 1 < (T)1));      \
  }

#define BITS(N, T)                                            \
  {                                                           \
    static T word = 12;                                       \
    EXPECT(shmem_atomic_fetch_and(&word, (T)10, next) == 12); \
    shmem_atomic_or(&word, (T)9, next);                       \
    shmem_##N##_atomic_xor(&word, 3, next);                   \
    EXPECT(shmem_atomic_fetch(&word, next) == 10);            \
  }

#define SUMS(N, T)                                                                                 \
  {                                                                                                \
    static T from[2], to[2];                                                                       \
    from[0] = 1, from[1] = (T)(me + 1);                                                            \
    EXPECT(!shmem_sum_reduce(SHMEM_TEAM_WORLD, to, from, 2) && to[1] == (T)(pes * (pes + 1) / 2)); \
    EXPECT(!shmem_sum_exscan(SHMEM_TEAM_WORLD, to, from, 2) && to[0] == (T)me);                    \
    EXPECT(!shmem_sum_inscan(SHMEM_TEAM_WORLD, from, from, 2) && from[1] == to[1] + (T)(me + 1));  \
  }

#define EXTREMES(N, T)                                                          \
  {                                                                             \
    static T from, to;                                                          \
    from = (T)(me + 1);                                                         \
    EXPECT(!shmem_max_reduce(SHMEM_TEAM_WORLD, &to, &from, 1) && to == (T)pes); \
    EXPECT(!shmem_min_reduce(SHMEM_TEAM_WORLD, &to, &from, 1) && to == 1);      \
  }

// The generic macros use the table too, so the cases are expanded only after it has been.
#define NOTHING
#define LATER(N, T, cases) cases NOTHING(N, T)
#define AGAIN(...) __VA_ARGS__
#define FOR_EACH(types, cases) AGAIN(UNISONO_TYPES_##types(LATER, cases))

static void every_type_has_its_calls(void) {
  FOR_EACH(STANDARD, TRANSFERS)
  FOR_EACH(COUNTER, COUNTERS)
  FOR_EACH(BITS, BITS)
  FOR_EACH(SUMMED, SUMS)
  FOR_EACH(STANDARD, EXTREMES)
  static double complex turn = I, expected = 1;
  shmem_complexd_prod_reduce(SHMEM_TEAM_WORLD, &turn, &turn, 1);
  for (int pe = 0; pe < pes; pe++) expected *= I;
  EXPECT(turn == expected);
}

static void operations_need_no_help_from_their_target(void) {
  static long flag;
  if (me == 0) {
    for (int pe = 0; pe < pes; pe++) pshmem_long_atomic_set(&flag, 1, pe);
  }
  while (__atomic_load_n(&flag, __ATOMIC_ACQUIRE) == 0) sched_yield();
}

static void vector_waits_mind_their_masks(void) {
  static int words[4] = {0, 7, 7, 9};
  const int all_out[4] = {1, 1, 1, 1}, first_out[4] = {1, 0, 0, 0}, values[4] = {1, 7, 8, 9};
  size_t indices[4], seen = 0;
  EXPECT(!shmem_test_all(words, 4, NULL, SHMEM_CMP_GE, 7) &&
         shmem_test_all(words, 4, first_out, SHMEM_CMP_GE, 7));
  EXPECT(shmem_wait_until_any(words, 4, all_out, SHMEM_CMP_EQ, 1) == SIZE_MAX);
  EXPECT(shmem_wait_until_some_vector(words, 4, indices, NULL, SHMEM_CMP_EQ, values) == 2 && indices[1] == 3);
  for (int turn = 0; turn < 50; turn++) seen |= 1u << shmem_test_any(words, 4, NULL, SHMEM_CMP_NE, 0);
  EXPECT(seen == 14);
}

static void teams_number_their_members(void) {
  shmem_team_t reversed, first, invalid;
  shmem_team_config_t config = {3};
  EXPECT(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, &config, SHMEM_TEAM_NUM_CONTEXTS,
                                   &reversed));
  EXPECT(!shmem_team_split_strided(reversed, 0, 0, 1, NULL, 0, &first));
  EXPECT((first != SHMEM_TEAM_INVALID) == (me == pes - 1) && shmem_team_my_pe(reversed) == pes - 1 - me);
  EXPECT(shmem_team_split_strided(reversed, 1, 1, pes, NULL, 0, &invalid) && invalid == SHMEM_TEAM_INVALID);
  EXPECT(shmem_team_n_pes(invalid) == -1 && shmem_sync(invalid) &&
         shmem_team_n_pes(SHMEMX_TEAM_NODE) == shmem_team_n_pes(SHMEM_TEAM_SHARED));
  config.num_contexts = 0;
  EXPECT(!shmem_team_get_config(reversed, SHMEM_TEAM_NUM_CONTEXTS, &config) && config.num_contexts == 3);

  static long own, root, old = -1, work[_SHMEM_BCAST_SYNC_SIZE], spread[2 * MOST_PES], packed[MOST_PES];
  own = me;
  EXPECT(!shmem_broadcast(reversed, &root, &own, 1, 0) && root == pes - 1);
  shmem_broadcast64(&old, &own, 1, 0, 0, 0, pes, work);
  EXPECT(old == (me == 0 ? -1 : 0));
  for (int pe = 0; pe < pes; pe++) spread[2 * pe] = 10 * me + pe;
  shmem_alltoalls(SHMEM_TEAM_WORLD, packed, spread, 1, 2, 1);
  for (int pe = 0; pe < pes; pe++) EXPECT(packed[pe] == 10 * pe + me);
  shmem_collect(SHMEM_TEAM_WORLD, spread, spread, me % 2);
  for (int odd = 0; odd < pes / 2; odd++) EXPECT(spread[odd] == 10 * (2 * odd + 1));
  if (me % 2 == 0) shmem_long_max_to_all(&old, &own, 1, 0, 1, (pes + 1) / 2, packed, work);
  EXPECT(me % 2 == 1 || old == (pes - 1) / 2 * 2);

  shmem_ctx_t context;
  EXPECT(!shmem_team_create_ctx(reversed, SHMEM_CTX_PRIVATE, &context));
  shmem_ctx_session_start(context, SHMEM_CTX_SESSION_BATCH, NULL, 0);
  EXPECT(shmem_g(context, &own, 0) == pes - 1 && !shmem_ctx_get_team(context, &invalid) &&
         invalid == reversed);
  shmem_ctx_session_stop(context);
  shmem_ctx_destroy(context);
  shmem_team_destroy(first);
  shmem_team_destroy(reversed);
}

// The heap has 8 MiB.
static void the_heap_runs_out_and_stays_usable(void) {
  // Only a call that meets no other PE can be made by one.
  if (me == 0) EXPECT(!shmem_malloc(0) && !shmem_calloc(0, 1) && !shmem_align(64, 0));
  char* block = shmalloc(6 << 20);
  strcpy(block, "kept");
  EXPECT(!shmem_malloc(3 << 20) && !shmem_calloc(SIZE_MAX, 2) && !shmem_realloc(block, 9 << 20));
  block = shmem_realloc(block, 7 << 20);
  char text[5];
  shmem_getmem(text, block, sizeof text, next);
  EXPECT(!strcmp(text, "kept"));
  shfree(block);
  char *zeros = shmem_calloc(5, 1), *aligned = shmem_align(4 << 20, 1);
  EXPECT(!memcmp(zeros, "\0\0\0\0", 5) && aligned && (uintptr_t)aligned % (4 << 20) == 0);
}

// Each PE asks for the lock only once its predecessor has, which changes the lock's word on PE 0.
static void locks_are_served_in_order(void) {
  static long lock, turn, served;
  shmem_long_wait_until(&turn, SHMEM_CMP_EQ, me != 0);
  shmem_set_lock(&lock);
  for (int pe = 1; me == 0 && pe < pes; pe++) {
    const long before = shmem_long_atomic_fetch(&lock, 0);
    shmem_long_atomic_set(&turn, 1, pe);
    shmem_long_wait(&lock, before);
  }
  EXPECT(shmem_test_lock(&lock) == 1 && shmem_long_g(&served, 0) == me);
  shmem_long_p(&served, me + 1, 0);
  shmem_clear_lock(&lock);
}

static void* wait_on_a_thread(void* flag) {
  shmem_int_wait_until(flag, _SHMEM_CMP_EQ, 1);
  return NULL;
}

static void a_wait_blocks_only_its_thread(void) {
  static int flag;
  pthread_t waiter;
  EXPECT(!pthread_create(&waiter, NULL, wait_on_a_thread, &flag));
  shmem_barrier_all();
  shmem_int_atomic_set(&flag, 1, next);
  EXPECT(!pthread_join(waiter, NULL));
}

int main(void) {
  int level, is_initialised;
  EXPECT(!shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level) && level == SHMEM_THREAD_MULTIPLE);
  me = _my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
  shmem_init();
  shmem_finalize();
  globals_are_symmetric_and_a_child_has_its_own();
  every_type_has_its_calls();
  operations_need_no_help_from_their_target();
  vector_waits_mind_their_masks();
  teams_number_their_members();
  the_heap_runs_out_and_stays_usable();
  locks_are_served_in_order();
  a_wait_blocks_only_its_thread();
  shmem_finalize();
  shmem_query_initialized(&is_initialised);
  EXPECT(!is_initialised);

  // A second job, which ends with the program.
  start_pes(0);
  EXPECT(shmem_int_g(&me, next) == next);
  printf("PE %d passed, one of %d here\n", me, shmem_team_n_pes(SHMEM_TEAM_SHARED));
  return 0;
}

// Making, regrouping, pausing and ending communicators, and their memory.
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

static void expect_place(ncclComm_t comm, int rank, int ranks) {
  int answer;
  EXPECT(ncclCommUserRank(comm, &answer) == ncclSuccess && answer == rank);
  EXPECT(ncclCommCount(comm, &answer) == ncclSuccess && answer == ranks);
}

CASE(non_blocking_calls_return_at_once_and_are_polled) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclUniqueId ids[2];
  ncclResult_t state;
  OK(ncclGetUniqueId(&ids[0]));
  OK(ncclGetUniqueId(&ids[1]));
  Rank all[2] = {new_rank(0, 2)};
  EXPECT(ncclCommInitRankScalable(&all[0].comm, 2, 0, 2, ids, &config) == ncclInProgress);
  EXPECT(ncclCommGetAsyncError(all[0].comm, &state) == ncclSuccess && state == ncclInProgress);
  REFUSED(ncclSend(NULL, 0, ncclFloat, 1, all[0].comm, NULL), ncclInvalidArgument, "not ready");
  all[1] = new_rank(1, 2);
  EXPECT(ncclCommInitRankScalable(&all[1].comm, 2, 1, 2, ids, &config) == ncclInProgress);
  for (int r = 0; r < 2; r++) OK(settled(all[r].comm));

  // One thread can make these calls in turn only if none of them waits.
  ncclComm_t children[2];
  for (int r = 0; r < 2; r++) EXPECT(ncclCommSplit(all[r].comm, 0, -r, &children[r], NULL) == ncclInProgress);
  for (int r = 0; r < 2; r++) OK(settled(all[r].comm));
  void* memory[2];
  ncclWindow_t windows[2];
  for (int r = 0; r < 2; r++) {
    expect_place(children[r], 1 - r, 2);
    use_device_of(&all[r]);
    OK(ncclMemAlloc(&memory[r], 4096));
    EXPECT(ncclCommWindowRegister(children[r], memory[r], 4096, &windows[r], 0) == ncclInProgress);
  }
  for (int r = 0; r < 2; r++) EXPECT(settled(children[r]) == ncclSuccess && windows[r] != NULL);
  for (int r = 0; r < 2; r++) {
    EXPECT(ncclCommFinalize(children[r]) == ncclInProgress);
    OK(settled(children[r]));
    OK(ncclCommDestroy(children[r]));
  }

  // The other rank makes neither of these calls.
  EXPECT(ncclCommShrink(all[0].comm, NULL, 0, &children[0], NULL, 0) == ncclInProgress);
  OK(ncclCommAbort(all[0].comm));
  EXPECT(settled(children[0]) != ncclSuccess);
  OK(ncclCommDestroy(children[0]));
  OK(ncclCommAbort(all[1].comm));
  OK(ncclGetUniqueId(&ids[0]));
  EXPECT(ncclCommInitRankConfig(&all[0].comm, 2, ids[0], 0, &config) == ncclInProgress);
  OK(ncclCommAbort(all[0].comm));
}

static void* abort_in_a_group(void* place) {
  ncclComm_t comm;
  while (!(comm = __atomic_load_n((ncclComm_t*)place, __ATOMIC_ACQUIRE))) usleep(100);
  // The outcome is the same either way, but the abort should usually find the other thread waiting.
  usleep(20000);
  OK(ncclGroupStart());
  OK(ncclCommAbort(comm));
  OK(ncclGroupEnd());
  return NULL;
}

CASE(another_thread_aborts_a_blocking_communicator) {
  OK(ncclCommAbort(NULL));
  OK(ncclCommDestroy(NULL));
  pthread_t helper;
  ncclUniqueId id;
  Rank all[2] = {new_rank(0, 2)};
  OK(ncclGetUniqueId(&id));
  OK(pthread_create(&helper, NULL, abort_in_a_group, &all[0].comm));
  EXPECT(ncclCommInitRank(&all[0].comm, 2, id, 0) != ncclSuccess && last_error_has("abort"));
  OK(pthread_join(helper, NULL));

  init_all(all, 2);
  float* buffer = new_floats(&all[0], 8, 0, 0);
  if (on_gpu) OK(ncclAllReduce(buffer, buffer, 8, ncclFloat, ncclSum, all[0].comm, all[0].stream));
  OK(pthread_create(&helper, NULL, abort_in_a_group, &all[0].comm));
  if (!on_gpu) EXPECT(ncclAllReduce(buffer, buffer, 8, ncclFloat, ncclSum, all[0].comm, NULL) != ncclSuccess);
  OK(pthread_join(helper, NULL));
  if (on_gpu) OK(cuStreamQuery(all[0].stream));
  // The peer fails only once it needs that rank.
  OK(settled(all[1].comm));
  use_device_of(&all[1]);
  ncclRecv(new_floats(&all[1], 8, 0, 0), 8, ncclFloat, 0, all[1].comm, all[1].stream);
  while (settled(all[1].comm) == ncclSuccess) usleep(1000);
  EXPECT(settled(all[1].comm) == ncclRemoteError && last_error_has("rank 0"));
  OK(ncclCommDestroy(all[1].comm));
}

static void windows(Rank* me) {
  const size_t count = 50000, bytes = count * sizeof(float);
  void *memory, *found, *registration;
  ncclWindow_t window;
  OK(ncclMemAlloc(&memory, bytes));
  OK(ncclCommWindowRegister(me->comm, memory, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
  EXPECT(window != NULL && ncclWinGetUserPtr(me->comm, window, &found) == ncclSuccess && found == memory);
  set_floats(me, memory, count, me->rank, 1);
  OK(ncclAllReduce(memory, memory, count, ncclFloat, ncclSum, me->comm, me->stream));
  EXPECT_FLOATS(me, memory, count, 1, 2);
  OK(ncclCommWindowDeregister(me->comm, window));
  REFUSED(ncclCommWindowDeregister(me->comm, window), ncclInvalidArgument, "not a window");
  meet();
  OK(ncclMemFree(memory));
  REFUSED(ncclMemFree(memory), ncclInvalidArgument, "not from ncclMemAlloc");

  OK(ncclCommRegister(me->comm, new_floats(me, count, 0, 0), bytes, &registration));
  OK(ncclCommDeregister(me->comm, registration));
  REFUSED(ncclCommDeregister(me->comm, registration), ncclInvalidArgument, "not a buffer");
  expect_sum(me, me->comm, 1, 2);
}

CASE(the_allocator_needs_no_communicator_and_makes_windows) { on_threads(2, windows); }

CASE(a_window_that_cannot_be_served_is_null) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  pid_t child = fork();
  Rank me = new_rank(child == 0, 2);
  OK(ncclCommInitRank(&me.comm, 2, id, me.rank));
  ncclWindow_t window = (ncclWindow_t)&id;
  OK(ncclCommWindowRegister(me.comm, malloc(4096), 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
  EXPECT(window == NULL);
  OK(ncclCommWindowDeregister(me.comm, window));
  expect_sum(&me, me.comm, 1, 2);
  OK(ncclCommDestroy(me.comm));
  int status;
  EXPECT(child == 0 || (waitpid(child, &status, 0) == child && status == 0));
}

static void split(Rank* me) {
  ncclComm_t child = me->comm;
  OK(ncclCommSplit(me->comm, me->rank == 1 ? NCCL_SPLIT_NOCOLOR : 4, -me->rank, &child, NULL));
  EXPECT((child == NULL) == (me->rank == 1));
  if (child) {
    int device;
    EXPECT(ncclCommCuDevice(child, &device) == ncclSuccess && device == (on_gpu ? 0 : -1));
    expect_place(child, me->rank == 0, 2);
    expect_sum(me, child, me->rank + 1, 4);
  }
  expect_sum(me, me->comm, 1, 3);
  meet();
  OK(ncclCommDestroy(child));
}

CASE(a_split_without_a_colour_is_null) { on_threads(3, split); }

static void shrink_and_grow(Rank* me) {
  static ncclUniqueId id;
  int excluded = 1;
  ncclComm_t shrunk = NULL, grown;
  if (me->rank != excluded) {
    OK(ncclCommShrink(me->comm, &excluded, 1, &shrunk, NULL, NCCL_SHRINK_ABORT));
    OK(settled(me->comm));
    expect_place(shrunk, me->rank / 2, 2);
    expect_sum(me, shrunk, me->rank, 2);
  }
  if (me->rank == 0) OK(ncclCommGetUniqueId(shrunk, &id));
  meet();
  OK(ncclCommGrow(shrunk, 3, me->rank == 2 ? NULL : &id, shrunk ? -1 : 2, &grown, NULL));
  expect_place(grown, shrunk ? me->rank / 2 : 2, 3);
  expect_sum(me, grown, me->rank, 3);
  if (me->rank == 0)
    REFUSED(ncclCommGrow(shrunk, 3, &id, -1, &(ncclComm_t){0}, NULL), ncclInvalidArgument, "latest");
  meet();
  OK(ncclCommDestroy(grown));
  OK(ncclCommDestroy(shrunk));
}

CASE(shrink_and_grow_keep_the_order_of_ranks) { on_threads(3, shrink_and_grow); }

static void leave_and_return(Rank* me) {
  ncclUniqueId id;
  ncclComm_t shrunk = NULL, grown;
  if (me->rank == 0) {
    OK(ncclCommShrink(me->comm, &(int){1}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
    OK(ncclCommGetUniqueId(shrunk, &id));
  }
  pass_id(me, &id);
  OK(ncclCommGrow(shrunk, 2, &id, shrunk ? -1 : 1, &grown, NULL));
  expect_sum(me, grown, 1 + me->rank, 3);
  OK(ncclCommDestroy(grown));
  OK(ncclCommDestroy(shrunk));
}

CASE(a_communicator_grows_to_another_machine) { on_two_machines(leave_and_return); }

static void pause_and_revoke(Rank* me) {
  uint64_t value;
  OK(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM));
  EXPECT(ncclCommMemStats(me->comm, ncclStatGpuMemSuspended, &value) == ncclSuccess && value == 1);
  EXPECT(ncclCommMemStats(me->comm, ncclStatGpuMemTotal, &value) == ncclSuccess && (value > 0) == on_gpu);
  REFUSED(ncclSend(NULL, 0, ncclFloat, 0, me->comm, me->stream), ncclInvalidUsage, "is suspended");
  OK(ncclCommResume(me->comm));
  REFUSED(ncclCommResume(me->comm), ncclInvalidUsage, "not suspended");
  expect_sum(me, me->comm, 1, 2);
  meet();

  ncclComm_t child;
  OK(ncclCommRevoke(me->comm, NCCL_REVOKE_DEFAULT));
  OK(settled(me->comm));
  REFUSED(ncclSend(NULL, 0, ncclFloat, 0, me->comm, me->stream), ncclInvalidUsage, "revoked");
  REFUSED(ncclCommFinalize(me->comm), ncclInvalidUsage, "revoked");
  OK(ncclCommSplit(me->comm, 0, 0, &child, NULL));
  expect_sum(me, child, 1, 2);
  OK(ncclCommFinalize(child));
  REFUSED(ncclCommFinalize(child), ncclInvalidArgument, "finalized");
  meet();
  OK(ncclCommDestroy(child));
}

CASE(suspend_resume_revoke_and_finalize) { on_threads(2, pause_and_revoke); }

static void forks(Rank* me) {
  expect_sum(me, me->comm, 1, 2);
  // The other rank is inside a call at the time of the fork, or is about to be.
  if (me->rank == 0) {
    pid_t child = fork();
    if (child == 0) {
      REFUSED(ncclSend(NULL, 0, ncclFloat, 1, me->comm, NULL), ncclInvalidUsage, "fork");
      OK(ncclCommAbort(me->comm));
      OK(ncclCommDestroy(me->comm));
      exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
  }
  expect_sum(me, me->comm, 2, 4);
  OK(settled(me->comm));
}

CASE(a_forked_child_does_no_harm) { on_threads(2, forks); }

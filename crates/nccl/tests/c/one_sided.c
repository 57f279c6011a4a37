// Puts into a peer's window, with signals.
#include <unistd.h>

#include "support.h"

// The header is of a release that does not have these yet.
typedef struct {
  int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;
ncclResult_t ncclPutSignal(const void*, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int, unsigned,
                           ncclComm_t, cudaStream_t);
ncclResult_t ncclSignal(int, int, int, unsigned, ncclComm_t, cudaStream_t);
ncclResult_t ncclWaitSignal(int, ncclWaitSignalDesc_t*, ncclComm_t, cudaStream_t);

enum { COUNT = 3000, BYTES = COUNT * sizeof(float) };

static void put_and_signal(Rank* me) {
  const int peer = 1 - me->rank;
  float *memory, *source = new_floats(me, COUNT, 0, 0);
  ncclWindow_t window;
  ncclWaitSignalDesc_t one = {1, peer, 0, 0}, two = {2, peer, 0, 0};
  REFUSED(ncclSignal(peer, 0, 0, 0, me->comm, me->stream), ncclInvalidUsage, "register one");
  OK(ncclMemAlloc((void**)&memory, 2 * BYTES));
  OK(ncclCommWindowRegister(me->comm, memory, 2 * BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
#define PUT(to, offset) \
  ncclPutSignal(source, COUNT, ncclFloat, to, window, offset, 0, 0, 0, me->comm, me->stream)
  REFUSED(PUT(peer, BYTES + 1), ncclInvalidArgument, "overrun");
  REFUSED(PUT(2, 0), ncclInvalidArgument, "peer 2 is out of range");
  REFUSED(ncclSignal(peer, 1, 0, 0, me->comm, me->stream), ncclInvalidArgument, "sigIdx (1)");

  for (int round = 0; round < 3; round++) {
    set_floats(me, source, COUNT, 10 * round + me->rank, 1);
    // A group's waits come after its puts, whatever their order.
    OK(ncclGroupStart());
    OK(ncclWaitSignal(1, &two, me->comm, me->stream));
    OK(PUT(peer, 0));
    OK(PUT(peer, BYTES));
    OK(ncclGroupEnd());
    EXPECT_FLOATS(me, memory, COUNT, 10 * round + peer, 1);
    EXPECT_FLOATS(me, memory + COUNT, COUNT, 10 * round + peer, 1);
    OK(ncclSignal(peer, 0, 0, 0, me->comm, me->stream));
    OK(ncclWaitSignal(1, &one, me->comm, me->stream));
  }
  synchronize(me);
}

static void exchange(Rank* me) {
  const int peer = 1 - me->rank;
  ncclWaitSignalDesc_t one = {1, peer, 0, 0};
  put_and_signal(me);
  meet();

  // Every signal has been used up, so this wait must hold the stream.
  if (on_gpu && me->rank == 0) {
    OK(ncclWaitSignal(1, &one, me->comm, me->stream));
    usleep(100000);
    EXPECT(cuStreamQuery(me->stream) == CUDA_ERROR_NOT_READY);
  }
  meet();
  if (on_gpu && me->rank == 1) OK(ncclSignal(peer, 0, 0, 0, me->comm, me->stream));
  synchronize(me);
  meet();
}

CASE(puts_arrive_with_their_signals) { on_threads(2, exchange); }

CASE(puts_reach_another_machine) { on_two_machines(put_and_signal); }

static void outlast_rank_1(Rank* me) {
  void* memory;
  ncclWindow_t window;
  OK(ncclMemAlloc(&memory, BYTES));
  OK(ncclCommWindowRegister(me->comm, memory, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
  meet();
  if (me->rank == 1) OK(ncclCommRevoke(me->comm, NCCL_REVOKE_DEFAULT));
  // Several ticks of the watcher, in which the news must fail nobody.
  usleep(400000);
  if (me->rank == 2) OK(ncclSignal(0, 0, 0, 0, me->comm, me->stream));
  if (me->rank != 0) return;
  OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 2, 0, 0}, me->comm, me->stream));
  synchronize(me);
  OK(settled(me->comm));
  ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1, 0, 0}, me->comm, me->stream);
  while (settled(me->comm) == ncclSuccess) usleep(1000);
  EXPECT(last_error_has("rank 1 (") && last_error_has("aborted its communicator"));
  if (!on_gpu) return;
  usleep(300000);
  EXPECT(cuStreamQuery(me->stream) == CUDA_ERROR_NOT_READY);
  OK(ncclCommRevoke(me->comm, NCCL_REVOKE_DEFAULT));
  synchronize(me);
}

CASE(a_wait_for_signals_needs_only_their_sender) { on_threads(3, outlast_rank_1); }

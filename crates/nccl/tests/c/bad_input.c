// Calls that are refused, and that leave buffers and communicators as they were.
#include <stdlib.h>
#include <string.h>

#include "support.h"

enum { COUNT = 16 };
#define INVALID(call, words) REFUSED(call, ncclInvalidArgument, words)

static void bad_arguments(Rank* me) {
  float *in = new_floats(me, 2 * COUNT, 1, 1), *out = new_floats(me, 2 * COUNT, -1, 0);
  ncclComm_t comm = me->comm, child;
  cudaStream_t stream = me->stream;
  INVALID(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, NULL, stream), "communicator is null");
  INVALID(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, (ncclComm_t)in, stream), "not a communicator");
  INVALID(ncclAllReduce(NULL, out, COUNT, ncclFloat, ncclSum, comm, stream), "input is null");
  INVALID(ncclAllReduce(in, NULL, COUNT, ncclFloat, ncclSum, comm, stream), "output is null");
  INVALID(ncclAllReduce(in, out, COUNT, ncclNumTypes, ncclSum, comm, stream), "12 is not a data type");
  INVALID(ncclAllReduce(in, out, COUNT, (ncclDataType_t)-1, ncclSum, comm, stream), "-1 is not a data type");
  INVALID(ncclAllReduce(in, out, COUNT, ncclFloat, ncclNumOps, comm, stream), "5 is not an operator");
  INVALID(ncclAllReduce(in, out, SIZE_MAX, ncclFloat, ncclSum, comm, stream), "overflows");
  INVALID(ncclBroadcast(in, out, COUNT, ncclFloat, 2, comm, stream), "root 2");
  INVALID(ncclGather(in, out, COUNT, ncclFloat, -1, comm, stream), "root is -1");
  INVALID(ncclSend(in, COUNT, ncclFloat, 2, comm, stream), "peer 2");
  INVALID(ncclRecv(out, COUNT, ncclFloat, -1, comm, stream), "peer is -1");
  INVALID(ncclRedOpDestroy(ncclSum, comm), "built in");
  INVALID(ncclCommCount(comm, NULL), "null");
  INVALID(ncclCommSplit(comm, -2, 0, &child, NULL), "colour is -2");
  INVALID(ncclCommShrink(comm, &me->rank, 1, &child, NULL, NCCL_SHRINK_ABORT), "the caller");
  INVALID(ncclCommRevoke(comm, 2), "flags");
  REFUSED(ncclSend(in, COUNT, ncclFloat, me->rank, comm, stream), ncclInvalidUsage, "itself");
  REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no open group");

  OK(ncclGroupStart());
  OK(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, comm, stream));
  INVALID(ncclReduce(in, out, COUNT, ncclFloat, ncclSum, 9, comm, stream), "root 9");
  INVALID(ncclGroupEnd(), "root 9");

  EXPECT_FLOATS(me, out, 2 * COUNT, -1, 0);
  OK(settled(comm));
  expect_sum(me, comm, 1, 2);
}

CASE(bad_arguments_touch_nothing) { on_threads(2, bad_arguments); }

CASE(a_destroyed_communicator_is_an_error) {
  Rank old, fresh;
  init_all(&old, 1);
  OK(ncclCommDestroy(old.comm));
  init_all(&fresh, 1);
  int count;
  INVALID(ncclSend(NULL, 0, ncclFloat, 0, old.comm, old.stream), "destroyed");
  INVALID(ncclCommCount(old.comm, &count), "destroyed");
  INVALID(ncclCommAbort(old.comm), "destroyed");
  INVALID(ncclCommDestroy(old.comm), "destroyed");
  for (ncclComm_t* any = (ncclComm_t[]){old.comm, fresh.comm, NULL}; *any; any++) {
    EXPECT(strstr(ncclGetLastError(*any), "ncclCommDestroy: ") != NULL);
  }
  expect_sum(&fresh, fresh.comm, 3, 3);
  destroy_all(&fresh, 1);
}

CASE(bad_ids_and_configs_are_refused) {
  Rank me = new_rank(0, 1);
  ncclUniqueId id = {{0}};
  INVALID(ncclCommInitRank(&me.comm, 1, id, 0), "all zeros");
  memset(&id, 0x5a, sizeof id);
  INVALID(ncclCommInitRank(&me.comm, 1, id, 0), "another library");
  INVALID(ncclGetUniqueId(NULL), "null");
  OK(ncclGetUniqueId(&id));
  INVALID(ncclCommInitRank(NULL, 1, id, 0), "null");
  INVALID(ncclCommInitRank(&me.comm, 0, id, 0), "rank count is 0");
  INVALID(ncclCommInitRank(&me.comm, INT_MAX, id, 0), "rank count");
  INVALID(ncclCommInitRank(&me.comm, 2, id, 2), "rank 2");
  INVALID(ncclCommInitRankScalable(&me.comm, 1, 0, 0, &id, NULL), "0 ids");
  if (on_gpu) INVALID(ncclCommInitAll(&me.comm, 1, &(int){64}), "no GPU 64");

  ncclConfig_t config = {0};
  INVALID(ncclCommInitRankConfig(&me.comm, 1, id, 0, &config), "NCCL_CONFIG_INITIALIZER");
  config = (ncclConfig_t)NCCL_CONFIG_INITIALIZER;
  config.minCTAs = 4;
  config.maxCTAs = 2;
  INVALID(ncclCommInitRankConfig(&me.comm, 1, id, 0, &config), "maxCTAs is 2");
  EXPECT(me.comm == NULL);

  // A group that fails leaves a handle that says so, and that can be freed.
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&me.comm, 2, id, 0));
  INVALID(ncclCommInitRank(&(ncclComm_t){0}, 2, id, 5), "rank 5");
  INVALID(ncclGroupEnd(), "rank 5");
  EXPECT(settled(me.comm) == ncclInvalidUsage);
  OK(ncclCommDestroy(me.comm));
}

CASE(configs_of_newer_and_older_releases_work) {
  _Static_assert(sizeof(ncclConfig_t) == 72, "the size in 2.27");
  struct {
    ncclConfig_t known;
    unsigned char unknown[200];
  } config = {.known = NCCL_CONFIG_INITIALIZER};
  memset(config.unknown, 0xff, sizeof config.unknown);
  for (int is_older = 0; is_older < 2; is_older++) {
    config.known.size = is_older ? offsetof(ncclConfig_t, splitShare) : sizeof config;
    // Beyond the older struct's end, these must not be read.
    config.known.splitShare = is_older ? 77 : 1;
    config.known.commName = is_older ? (const char*)1 : "newer";
    Rank me = new_rank(0, 1);
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclCommInitRankConfig(&me.comm, 1, id, 0, &config.known));
    expect_sum(&me, me.comm, 2, 2);
    destroy_all(&me, 1);
  }
}

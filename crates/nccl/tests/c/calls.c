// Groups, collectives, transfers and operators.
#include <stddef.h>

#include <unisono/norm.h>
#include <unistd.h>

#include "support.h"

enum { COUNT = 100, LARGE = 300000 };

CASE(groups_nest_and_one_thread_drives_all_ranks) {
  Rank all[2] = {new_rank(0, 2), new_rank(1, 2)};
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (Rank* rank = all; rank < all + 2; rank++) {
    use_device_of(rank);
    OK(ncclCommInitRank(&rank->comm, 2, id, rank->rank));
  }
  OK(ncclGroupEnd());

  float* buffers[2] = {new_floats(&all[0], COUNT, 0, 1), new_floats(&all[1], COUNT, 1, 1)};
  OK(ncclGroupStart());
  for (int r = 0; r < 2; r++) {
    OK(ncclGroupStart());
    OK(ncclAllReduce(buffers[r], buffers[r], COUNT, ncclFloat, ncclSum, all[r].comm, all[r].stream));
    OK(ncclGroupEnd());
  }
  EXPECT_FLOATS(&all[0], buffers[0], COUNT, 0, 1);
  OK(ncclGroupEnd());
  for (int r = 0; r < 2; r++) EXPECT_FLOATS(&all[r], buffers[r], COUNT, 1, 2);

  ncclComm_t halves[2];
  OK(ncclGroupStart());
  for (int r = 0; r < 2; r++) OK(ncclCommSplit(all[r].comm, r, 0, &halves[r], NULL));
  OK(ncclGroupEnd());
  for (int r = 0; r < 2; r++) expect_sum(&all[r], halves[r], 7, 7);
  OK(ncclGroupStart());
  for (int r = 0; r < 2; r++) OK(ncclCommDestroy(halves[r]));
  OK(ncclGroupEnd());
  destroy_all(all, 2);
}

static void exchange(Rank* me) {
  if (me->rank == 2) return;
  int peer = 1 - me->rank;
  float *large = new_floats(me, LARGE, me->rank, 1), *small = new_floats(me, COUNT, 50 + me->rank, 0);
  float* received = new_floats(me, LARGE + 2 * COUNT, -1, 0);
  // Both send first, which only works if the receives advance at the same time.
  OK(ncclGroupStart());
  OK(ncclSend(large, LARGE, ncclFloat, peer, me->comm, me->stream));
  OK(ncclSend(small, COUNT, ncclFloat, peer, me->comm, me->stream));
  OK(ncclSend(small, COUNT, ncclFloat, me->rank, me->comm, me->stream));
  OK(ncclRecv(received, LARGE, ncclFloat, peer, me->comm, me->stream));
  OK(ncclRecv(received + LARGE, COUNT, ncclFloat, peer, me->comm, me->stream));
  OK(ncclRecv(received + LARGE + COUNT, COUNT, ncclFloat, me->rank, me->comm, me->stream));
  OK(ncclGroupEnd());
  EXPECT_FLOATS(me, received, LARGE, peer, 1);
  EXPECT_FLOATS(me, received + LARGE, COUNT, 50 + peer, 0);
  EXPECT_FLOATS(me, received + LARGE + COUNT, COUNT, 50 + me->rank, 0);
}

CASE(transfers_advance_independently_between_two_ranks) { on_threads(3, exchange); }

static void in_place(Rank* me) {
  const int ranks = me->ranks, root = 1, all = ranks * COUNT, mine = me->rank * COUNT;
  const bool is_root = me->rank == root;
  float* buffer = new_floats(me, all, -1, 0);
  float* part = buffer + mine;

  set_floats(me, part, COUNT, mine, 1);
  OK(ncclAllGather(part, buffer, COUNT, ncclFloat, me->comm, me->stream));
  EXPECT_FLOATS(me, buffer, all, 0, 1);
  OK(ncclReduceScatter(buffer, part, COUNT, ncclFloat, ncclSum, me->comm, me->stream));
  EXPECT_FLOATS(me, part, COUNT, ranks * mine, ranks);
  OK(ncclGather(part, is_root ? buffer : NULL, COUNT, ncclFloat, root, me->comm, me->stream));
  if (is_root) EXPECT_FLOATS(me, buffer, all, 0, ranks);

  set_floats(me, buffer, all, is_root ? 5 : 0, is_root);
  OK(ncclScatter(is_root ? buffer : NULL, part, COUNT, ncclFloat, root, me->comm, me->stream));
  EXPECT_FLOATS(me, part, COUNT, 5 + mine, 1);
  OK(ncclBroadcast(is_root ? buffer : NULL, buffer, all, ncclFloat, root, me->comm, me->stream));
  EXPECT_FLOATS(me, buffer, all, 5, 1);
  OK(ncclReduce(buffer, is_root ? buffer : NULL, all, ncclFloat, ncclSum, root, me->comm, me->stream));
  EXPECT_FLOATS(me, buffer, all, is_root ? 5 * ranks : 5, is_root ? ranks : 1);
  OK(ncclBcast(buffer, all, ncclFloat, root, me->comm, me->stream));
  EXPECT_FLOATS(me, buffer, all, 5 * ranks, ranks);

  set_floats(me, buffer, all, 1000 * me->rank, 1);
  OK(ncclAlltoAll(buffer, buffer, COUNT, ncclFloat, me->comm, me->stream));
  for (int peer = 0; peer < ranks; peer++)
    EXPECT_FLOATS(me, buffer + peer * COUNT, COUNT, 1000 * peer + mine, 1);
}

CASE(in_place_calls_and_unused_null_buffers) { on_threads(3, in_place); }

static void count_zero(Rank* me) {
  if (me->rank == 0) OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, me->comm, me->stream));
  float* buffer = new_floats(me, COUNT, me->rank + 1, 0);
  if (me->rank == 0) {
    OK(ncclSend(NULL, 0, ncclFloat, 1, me->comm, me->stream));
    OK(ncclSend(buffer, COUNT, ncclFloat, 1, me->comm, me->stream));
  } else {
    OK(ncclRecv(NULL, 0, ncclFloat, 0, me->comm, me->stream));
    OK(ncclRecv(buffer, COUNT, ncclFloat, 0, me->comm, me->stream));
  }
  EXPECT_FLOATS(me, buffer, COUNT, 1, 0);
  expect_sum(me, me->comm, 1, 2);

  // An empty send is matched, so a receive of another size is a disagreement.
  meet();
  if (me->rank == 0) {
    ncclSend(NULL, 0, ncclFloat, 1, me->comm, me->stream);
  } else {
    ncclRecv(buffer, COUNT, ncclFloat, 0, me->comm, me->stream);
    while (settled(me->comm) == ncclSuccess) usleep(1000);
    EXPECT(settled(me->comm) == ncclInvalidUsage);
    // The failed call holds its stream until the failure is taken.
    if (on_gpu) EXPECT(cuStreamQuery(me->stream) == CUDA_ERROR_NOT_READY);
    OK(ncclCommRevoke(me->comm, NCCL_REVOKE_DEFAULT));
  }
}

CASE(empty_collectives_do_nothing_and_empty_transfers_are_matched) { on_threads(2, count_zero); }

static void alone(Rank* me) {
  float *input = new_floats(me, COUNT, 1, 1), *output = new_floats(me, COUNT, 0, 0), three = 3;
  OK(ncclAllReduce(input, output, COUNT, ncclFloat, ncclAvg, me->comm, me->stream));
  EXPECT_FLOATS(me, output, COUNT, 1, 1);
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, &three, ncclFloat, ncclScalarHostImmediate, me->comm));
  OK(ncclAllReduce(input, input, COUNT, ncclFloat, op, me->comm, me->stream));
  EXPECT_FLOATS(me, input, COUNT, 3, 3);
}

CASE(one_rank_copies_and_scales) { on_threads(1, alone); }

static void scalars(Rank* me) {
  float *input = new_floats(me, COUNT, 0, 1), *output = new_floats(me, COUNT, 0, 0);
  float on_host = me->rank + 1, *on_device = new_floats(me, 1, 99, 0);
  ncclRedOp_t early, late;
  OK(ncclRedOpCreatePreMulSum(&early, &on_host, ncclFloat, ncclScalarHostImmediate, me->comm));
  OK(ncclRedOpCreatePreMulSum(&late, on_device, ncclFloat, ncclScalarDevice, me->comm));
  on_host = 99;
  OK(ncclGroupStart());
  OK(ncclAllReduce(input, output, COUNT, ncclFloat, early, me->comm, me->stream));
  OK(ncclRedOpDestroy(early, me->comm));
  OK(ncclGroupEnd());
  EXPECT_FLOATS(me, output, COUNT, 0, 3);
  for (int factor = 2; factor < 4; factor++) {
    set_floats(me, on_device, 1, factor, 0);
    OK(ncclAllReduce(input, output, COUNT, ncclFloat, late, me->comm, me->stream));
    EXPECT_FLOATS(me, output, COUNT, 0, 2 * factor);
  }
  REFUSED(ncclAllReduce(input, output, 1, ncclFloat, early, me->comm, me->stream), ncclInvalidArgument,
          "operator");
  REFUSED(ncclAllReduce(input, output, 1, ncclInt, late, me->comm, me->stream), ncclInvalidArgument,
          "created for");
}

CASE(host_scalars_are_read_at_once_and_device_scalars_at_each_run) { on_threads(2, scalars); }

static void simulate(Rank* me) {
  float* buffer = new_floats(me, LARGE, 1, 0);
  ncclSimInfo_t small = NCCL_SIM_INFO_INITIALIZER, large = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclAllReduce(buffer, buffer, 1, ncclFloat, ncclSum, me->comm, me->stream));
  OK(ncclGroupSimulateEnd(&small));
  OK(ncclGroupStart());
  OK(ncclAllReduce(buffer, buffer, LARGE, ncclFloat, ncclSum, me->comm, me->stream));
  OK(ncclGroupSimulateEnd(&large));
  EXPECT(0 < small.estimatedTime && small.estimatedTime < large.estimatedTime);
  EXPECT_FLOATS(me, buffer, LARGE, 1, 0);
}

CASE(a_simulated_group_is_timed_and_not_run) { on_threads(2, simulate); }

static void normalize(Rank* me) {
  enum { ROWS = 3, LENGTH = 24 };
  float *rows = new_floats(me, ROWS * LENGTH, me->rank, 0), *residual = new_floats(me, ROWS * LENGTH, 3, 0);
  float *weight = new_floats(me, LENGTH, 0, 1), *codes = new_floats(me, ROWS * LENGTH / 4, 0, 0);
  unisonoRmsNorm_t norm = UNISONO_RMS_NORM_INITIALIZER;
  REFUSED(unisonoAllReduceRmsNorm(rows, residual, weight, rows, ROWS, LENGTH, ncclFloat, NULL, me->comm,
                                  me->stream),
          ncclInvalidArgument, "UNISONO_RMS_NORM_INITIALIZER");
  norm.epsilon = 0, norm.weightBias = 5, norm.quantized = codes;
  REFUSED(unisonoAllReduceRmsNorm(rows, residual, weight, rows, ROWS, LENGTH, ncclFloat, &norm, me->comm,
                                  me->stream),
          ncclInvalidArgument, "the scale is null");
  norm.scales = new_floats(me, ROWS, 0, 0), norm.scalesRows = 1;
  OK(unisonoAllReduceRmsNorm(rows, residual, weight, rows, ROWS, LENGTH, ncclFloat, &norm, me->comm,
                             me->stream));
  EXPECT_FLOATS(me, residual, ROWS * LENGTH, 4, 0);
  for (int row = 0; row < ROWS; row++) EXPECT_FLOATS(me, rows + row * LENGTH, LENGTH, 5, 1);
  EXPECT(holds(me, norm.scales, ROWS, 28.0f / 448, 0) || holds(me, norm.scales, ROWS, 28.0f / 240, 0));
}

CASE(an_all_reduce_ends_in_a_norm) { on_threads(2, normalize); }

// Streams, graphs and kinds of memory that only a GPU has.
#include "support.h"

enum { COUNT = 64 };

// Holds the stream until `*gate` is set.
static volatile unsigned* close_gate(cudaStream_t stream) {
  unsigned* gate;
  CUdeviceptr address;
  OK(cuMemHostAlloc((void**)&gate, sizeof *gate, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE));
  *gate = 0;
  OK(cuMemHostGetDevicePointer(&address, gate, 0));
  OK(cuStreamWaitValue32(stream, address, 1, CU_STREAM_WAIT_VALUE_EQ));
  return gate;
}

static void several_streams(Rank* me) {
  Rank other = *me, elsewhere = {.rank = me->rank + 1};
  other.stream = new_stream(me);
  float *first = new_floats(me, COUNT, 0, 0), *second = new_floats(me, COUNT, 1, 0);
  float* fives = new_floats(me, COUNT, 5, 0);

  // The group must wait for the second stream, which is still to write its first input.
  volatile unsigned* gate = close_gate(other.stream);
  OK(cuMemcpyDtoDAsync((CUdeviceptr)first, (CUdeviceptr)fives, COUNT * sizeof(float), other.stream));
  use_device_of(&elsewhere);
  OK(ncclGroupStart());
  OK(ncclAllReduce(first, first, COUNT, ncclFloat, ncclSum, me->comm, me->stream));
  OK(ncclAllReduce(second, second, COUNT, ncclFloat, ncclSum, me->comm, other.stream));
  OK(ncclGroupEnd());
  CUdevice current;
  OK(cuCtxGetDevice(&current));
  EXPECT(current == elsewhere.rank % 2);
  use_device_of(me);
  EXPECT(cuStreamQuery(me->stream) == CUDA_ERROR_NOT_READY);
  meet();
  *gate = 1;
  EXPECT_FLOATS(&other, first, COUNT, 10, 0);
  EXPECT_FLOATS(me, second, COUNT, 2, 0);

  // A later call on a free stream must follow an earlier one on a held stream.
  gate = close_gate(me->stream);
  OK(ncclAllReduce(fives, first, COUNT, ncclFloat, ncclProd, me->comm, me->stream));
  OK(ncclAllReduce(first, second, COUNT, ncclFloat, ncclSum, me->comm, other.stream));
  EXPECT(cuStreamQuery(other.stream) == CUDA_ERROR_NOT_READY);
  meet();
  *gate = 1;
  EXPECT_FLOATS(&other, second, COUNT, 50, 0);
}

CASE(calls_are_queued_and_ordered_across_streams) { on_threads(2, several_streams); }

// As under PyTorch's DataParallel, when two of the GPUs that it is shown are on one card.
CASE(ranks_on_one_gpu_share_a_stream_in_a_group) {
  Rank all[3];
  float* buffers[3];
  init_all(all, 3);
  all[2].stream = all[0].stream;
  for (int rank = 0; rank < 3; rank++) buffers[rank] = new_floats(&all[rank], COUNT, 1, 0);
  float *fives = new_floats(&all[2], COUNT, 5, 0), *seen = new_floats(&all[2], COUNT, 0, 0);
  volatile unsigned* gate = close_gate(all[2].stream);
  OK(cuMemcpyDtoDAsync((CUdeviceptr)buffers[2], (CUdeviceptr)fives, COUNT * sizeof(float), all[2].stream));
  for (int round = 0; round < 2; round++) {
    OK(ncclGroupStart());
    for (int rank = 0; rank < 3; rank++) {
      OK(ncclAllReduce(buffers[rank], buffers[rank], COUNT, ncclFloat, ncclSum, all[rank].comm,
                       all[rank].stream));
    }
    OK(ncclGroupEnd());
  }
  OK(cuMemcpyDtoDAsync((CUdeviceptr)seen, (CUdeviceptr)buffers[2], COUNT * sizeof(float), all[2].stream));
  *gate = 1;
  EXPECT_FLOATS(&all[2], seen, COUNT, 21, 0);
  for (int rank = 0; rank < 3; rank++) EXPECT_FLOATS(&all[rank], buffers[rank], COUNT, 21, 0);
  destroy_all(all, 3);
}

static void replay(Rank* me) {
  int peer = 1 - me->rank;
  float *input = new_floats(me, COUNT, 0, 0), *sum = new_floats(me, COUNT, 0, 0);
  float* received = new_floats(me, COUNT, 0, 0);
  CUgraph graph;
  CUgraphExec executable;
  OK(cuStreamBeginCapture(me->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  OK(ncclAllReduce(input, sum, COUNT, ncclFloat, ncclSum, me->comm, me->stream));
  OK(ncclGroupStart());
  OK(ncclSend(input, COUNT, ncclFloat, peer, me->comm, me->stream));
  OK(ncclRecv(received, COUNT, ncclFloat, peer, me->comm, me->stream));
  OK(ncclGroupEnd());
  OK(cuStreamEndCapture(me->stream, &graph));
  OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  for (int round = 0; round < 3; round++) {
    set_floats(me, input, COUNT, 10 * round + me->rank, 1);
    OK(cuGraphLaunch(executable, me->stream));
    EXPECT_FLOATS(me, sum, COUNT, 20 * round + 1, 2);
    EXPECT_FLOATS(me, received, COUNT, 10 * round + peer, 1);
    expect_sum(me, me->comm, round, 2 * round);
  }
  meet();
  OK(ncclCommDestroy(me->comm));
  me->comm = NULL;
  OK(cuGraphExecDestroy(executable));
  OK(cuGraphDestroy(graph));
}

CASE(graphs_alternate_with_eager_calls_and_outlive_the_communicator) { on_threads(2, replay); }

#if !defined(__HIP_PLATFORM_AMD__)
// Memory as an expandable segment has it: mapped into a reservation, with no handle that can be exported.
static void remapped(Rank* me) {
  CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = me->rank % 2};
  CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
  CUmemAccessDesc access = {.location = location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const size_t count = 40000;
  size_t bytes;
  CUdeviceptr address;
  OK(cuMemGetAllocationGranularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  EXPECT(bytes > 2 * count * sizeof(float));
  OK(cuMemAddressReserve(&address, bytes, 0, 0, 0));
  for (int round = 1; round < 3; round++) {
    CUmemGenericAllocationHandle memory;
    OK(cuMemCreate(&memory, bytes, &properties, 0));
    OK(cuMemMap(address, bytes, 0, memory, 0));
    OK(cuMemSetAccess(address, bytes, &access, 1));
    float* slice = (float*)address + 129 + me->rank;
    set_floats(me, slice, count, round, 1);
    OK(ncclAllReduce(slice, slice, count, ncclFloat, ncclSum, me->comm, me->stream));
    EXPECT_FLOATS(me, slice, count, 2 * round, 2);
    OK(cuMemUnmap(address, bytes));
    OK(cuMemRelease(memory));
  }
}

CASE(slices_of_unexportable_memory_at_reused_addresses) { on_threads(2, remapped); }
#endif

CASE(aborts_in_a_group_drain_communicators_that_share_a_stream) {
  Rank front[2], behind[2];
  init_all(front, 2);
  init_all(behind, 2);
  float* buffer = new_floats(&front[0], COUNT, 0, 0);
  OK(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, front[0].comm, front[0].stream));
  OK(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, behind[0].comm, front[0].stream));
  EXPECT(cuStreamQuery(front[0].stream) == CUDA_ERROR_NOT_READY);
  OK(ncclGroupStart());
  OK(ncclCommAbort(behind[0].comm));
  OK(ncclCommAbort(front[0].comm));
  OK(ncclGroupEnd());
  OK(cuStreamQuery(front[0].stream));
  OK(ncclCommAbort(front[1].comm));
  OK(ncclCommAbort(behind[1].comm));
}

CASE(an_abort_drains_a_replayed_graph) {
  Rank all[2];
  init_all(all, 2);
  float* buffer = new_floats(&all[0], COUNT, 0, 0);
  CUgraph graph;
  CUgraphExec executable;
  OK(cuStreamBeginCapture(all[0].stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  OK(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, all[0].comm, all[0].stream));
  OK(cuStreamEndCapture(all[0].stream, &graph));
  OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  OK(cuGraphLaunch(executable, all[0].stream));
  EXPECT(cuStreamQuery(all[0].stream) == CUDA_ERROR_NOT_READY);
  OK(ncclCommAbort(all[0].comm));
  OK(cuStreamQuery(all[0].stream));
  OK(cuGraphExecDestroy(executable));
  OK(cuGraphDestroy(graph));
  OK(ncclCommAbort(all[1].comm));
}

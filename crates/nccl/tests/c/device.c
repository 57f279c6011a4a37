// Reads the device interface's structures as NVIDIA's device functions do, at the offsets of their headers.
#include <stdint.h>
#include <string.h>

#include "support.h"

ncclResult_t ncclDevCommCreate(ncclComm_t, const void*, void*);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const void*);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t, int, void*);
ncclResult_t ncclCommQueryProperties(ncclComm_t, void*);

enum { COUNT = 1000, BYTES = COUNT * sizeof(float), BARRIERS = 5, UNTOUCHED = 0x5a };

// The sizes of the requirements and of ncclDevComm, and the offsets of rank, of the inlined window's
// lsaFlatBase and stride4G, and of lsaBarrier and abortFlag.
static const struct {
  unsigned version, asked, made, rank, base, stride, barrier, abort;
} kReleases[] = {
    {22809, 56, 200, 0, 48, 64, 120, 0},   {22903, 72, 200, 0, 48, 64, 120, 0},
    {22907, 88, 224, 0, 48, 64, 120, 216}, {23007, 96, 240, 8, 56, 72, 128, 208},
    {23102, 120, 248, 8, 48, 56, 80, 168}, {23207, 136, 248, 8, 48, 56, 80, 168},
};

static uint64_t field(const char* structure, size_t offset, size_t bytes) {
  uint64_t value = 0;
  memcpy(&value, structure + offset, bytes);
  return value;
}

static uint64_t load(const Rank* me, uint64_t address, size_t bytes) {
  uint64_t value = 0;
  OK(cuMemcpyDtoHAsync(&value, (CUdeviceptr)address, bytes, me->stream));
  synchronize(me);
  return value;
}

static void use_window(Rank* me, ncclWindow_t window) {
  uint64_t handle = (uint64_t)window, base = load(me, handle + 8, 8), stride = load(me, handle + 24, 4),
           found;
  EXPECT(load(me, handle + 16, 4) == (uint64_t)me->rank && load(me, handle + 20, 4) == (uint64_t)me->rank);
  for (int peer = 0; peer < me->ranks; peer++) {
    EXPECT(load(me, load(me, handle + 96, 8) + 4 * peer, 4) == peer * stride);
    OK(ncclGetPeerDevicePointer(window, 8, peer, &found));
    EXPECT(found == base + (peer * stride << 32) + 8);
    EXPECT_FLOATS(me, (float*)(found - 8), COUNT, 10 * peer, 1);
  }
  REFUSED(ncclGetPeerDevicePointer(window, 0, me->ranks, &found), ncclInvalidArgument, "out of range");
}

static void use_device_communicator(Rank* me, size_t release, ncclWindow_t window, void* buffer) {
  const __auto_type layout = &kReleases[release];
  uint32_t asked[40] = {0}, *common = asked, resource_handle = 0;
  uint64_t resource[7] = {0, 100, 4096, (uint64_t)&resource_handle}, list = (uint64_t)resource;
  if (layout->version >= 22900) {
    asked[0] = layout->asked, asked[2] = 0xcafebeef, asked[3] = layout->version, common += 4;
  }
  memcpy(common, &list, sizeof list);
  common[6] = common[7] = BARRIERS;
  _Alignas(8) char made[256];
  memset(made, UNTOUCHED, sizeof made);
  OK(ncclDevCommCreate(me->comm, asked, made));
  EXPECT(made[layout->made - 1] == 0 && made[layout->made] == UNTOUCHED && resource_handle == 4096 / 128);
  for (size_t team = layout->rank; team < layout->rank + 24; team += 12) {
    EXPECT(field(made, team, 4) == (uint64_t)me->rank && field(made, team + 4, 8) == (2 | 1ull << 63));
  }
  uint64_t table = field(made, layout->rank + 24, 8), base = field(made, layout->base, 8);
  EXPECT(load(me, table, 8) == (uint64_t)buffer && load(me, table + 16, 8) == (uint64_t)window);
  EXPECT(load(me, field(made, layout->rank + 32, 8) + 8, 8) == base);
  EXPECT(layout->abort == 0 || load(me, field(made, layout->abort, 8), 4) == 0);

  // A barrier's last word, which its peer writes.
  EXPECT(field(made, layout->barrier + 4, 4) == BARRIERS);
  uint64_t word = base + 128 * field(made, layout->barrier, 4) + 4 * (5 * BARRIERS - 1);
  uint64_t stride = field(made, layout->stride, 4) << 32;
  EXPECT(load(me, word + me->rank * stride, 4) == 0);
  meet();
  set_floats(me, (float*)(word + (1 - me->rank) * stride), 1, 1 + me->rank, 0);
  synchronize(me);
  meet();
  EXPECT_FLOATS(me, (float*)(word + me->rank * stride), 1, 2 - me->rank, 0);
  OK(ncclDevCommDestroy(me->comm, made));
  REFUSED(ncclDevCommDestroy(me->comm, made), ncclInvalidArgument, "was destroyed");

  common[4] = 1;
  REFUSED(ncclDevCommCreate(me->comm, asked, made), ncclInvalidUsage, "multimem");
  common[12] = 1;
  REFUSED(ncclDevCommCreate(me->comm, asked, made), ncclInvalidUsage, "GIN");
}

static void body(Rank* me) {
  uint32_t properties[12] = {40, 0, 0xcafebeef, 22903, [10] = UNTOUCHED};
  OK(ncclCommQueryProperties(me->comm, properties));
  EXPECT(properties[8] == 1 && properties[10] == UNTOUCHED);

  // The ranks' windows lie at different pages of allocations of different sizes.
  const size_t skipped = 4096 + me->rank * (2 << 20);
  char* memory;
  ncclWindow_t window;
  OK(ncclMemAlloc((void**)&memory, skipped + BYTES));
  set_floats(me, (float*)(memory + skipped), COUNT, 10 * me->rank, 1);
  synchronize(me);
  OK(ncclCommWindowRegister(me->comm, memory + skipped, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
  use_window(me, window);
  for (size_t release = 0; release < sizeof kReleases / sizeof *kReleases; release++) {
    use_device_communicator(me, release, window, memory + skipped);
  }
  OK(ncclCommWindowDeregister(me->comm, window));
  REFUSED(ncclGetPeerDevicePointer(window, 0, 0, &memory), ncclInvalidArgument, "not a window");
}

CASE(kernels_find_peers_through_windows_and_device_communicators) { on_threads(2, body); }

// Schedules a block's lanes, and serves the calls that arch/simulator.h makes.
//
// A lane runs until it must wait for others or polls. Pollers resume only when no other lane can run.
#include "block.h"

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <utility>

#include "fibre.h"
#include "memory.h"
#include "unisono/arch/shmem.h"

extern "C" void* __tls_get_addr(size_t* module_and_offset);

namespace unisono::simulator {
namespace {

constexpr uint32_t kNarrowestWave = 32, kWidestWave = 64;

struct Company;

struct Lane {
  Position position;
  Fibre fibre;
  Lane* next;
  uint64_t outcome;
  std::shared_ptr<Company> company = {};
};

struct LaneQueue {
  Lane *first = nullptr, *last = nullptr;

  void push(Lane* lane) {
    lane->next = nullptr;
    (first ? last->next : first) = lane;
    last = lane;
  }
  Lane* pop() { return std::exchange(first, first->next); }
};

// Where a block or a wave meets. Lanes that have returned are not waited for.
struct Barrier {
  uint32_t alive = 0, arrived = 0;
  uint64_t votes = 0;
  LaneQueue waiting;
};

// The lanes of a wave that have taken a branch together.
struct Company : Barrier {
  uint64_t lanes = 0;
};

struct Wave : Barrier {
  std::shared_ptr<Company> gathering = {};
  WaveOperation operation;
  LineShare* shares[kWidestWave] = {};
};

struct Block {
  const Launch& launch;
  Device& device;
  uint32_t wave_lanes;
  bool may_access;
  Lane* running = nullptr;
  Fibre thread = nullptr;
  LaneQueue ready = {}, polling = {};
  Barrier barrier = {};
  Barrier teams[kMostThreads / kNarrowestWave] = {};
  Wave waves[kMostThreads / kNarrowestWave] = {};

  bool has_stored = false;
  Backoff backoff = {};

  std::vector<Region> known_regions = {};
  const Region* latest_region = nullptr;
  uint64_t known_revocations = 0;

  Wave& wave() { return waves[running->position.thread / wave_lanes]; }
  uint64_t lane_bit() const { return 1ull << running->position.thread % wave_lanes; }
};

__attribute__((tls_model("initial-exec"))) thread_local Block* block;

void leave_block() { switch_fibre(&block->running->fibre, block->thread); }

[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(CUresult status, const char* format, ...) {
  char reason[256];
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  const Position& where = block->running->position;
  block->device.fail(status, "kernel %s, block %u, thread %u: %s", block->launch.function->name.c_str(),
                     where.block, where.thread, reason);
  leave_block();
  __builtin_unreachable();
}

void resume_pollers() {
  if (!block->polling.first) {
    fault(CUDA_ERROR_LAUNCH_FAILED,
          "a barrier can never complete: %u threads wait for the block and %u for their waves",
          block->barrier.arrived, block->barrier.alive - block->barrier.arrived);
  }
  if (block->device.failure != CUDA_SUCCESS) leave_block();
  std::exchange(block->has_stored, false) ? block->backoff.reset() : block->backoff.wait();
  block->ready = std::exchange(block->polling, {});
}

void suspend_lane() {
  if (!block->ready.first) resume_pollers();
  Lane* suspended = std::exchange(block->running, block->ready.pop());
  if (suspended != block->running) switch_fibre(&suspended->fibre, block->running->fibre);
}

uint64_t open_barrier(Barrier& barrier) {
  uint64_t outcome = std::exchange(barrier.votes, 0);
  barrier.arrived = 0;
  while (barrier.waiting.first) {
    Lane* lane = barrier.waiting.pop();
    lane->outcome = outcome;
    block->ready.push(lane);
  }
  return outcome;
}

// The last lane to arrive runs on, so the lanes' order changes from one barrier to the next.
uint64_t arrive(Barrier& barrier, bool vote) {
  if (vote) barrier.votes |= block->lane_bit();
  if (++barrier.arrived == barrier.alive) return open_barrier(barrier);
  barrier.waiting.push(block->running);
  suspend_lane();
  return block->running->outcome;
}

Wave& join_wave(WaveOperation operation) {
  Wave& wave = block->wave();
  if (wave.arrived && wave.operation != operation)
    fault(CUDA_ERROR_LAUNCH_FAILED, "the lanes of a wave are in different operations");
  wave.operation = operation;
  return wave;
}

void run_lane() {
  block->launch.function->kernel->body(block->launch.arguments.data());
  Wave& wave = block->wave();
  wave.shares[block->running->position.thread % block->wave_lanes] = nullptr;
  if (--wave.alive == wave.arrived && wave.arrived) {
    // No lane has moved the lines, so the first to wait is woken alone, to arrive again as the last.
    if (wave.operation != WaveOperation::kVote) {
      wave.arrived--;
      wave.waiting.first->outcome = true;
      block->ready.push(wave.waiting.pop());
    } else {
      open_barrier(wave);
    }
  }
  if (--block->barrier.alive == 0) leave_block();
  if (block->barrier.alive == block->barrier.arrived) open_barrier(block->barrier);
  suspend_lane();
}

void check_lines(const Wave& wave) {
  for (uint32_t lane = 0; lane < block->wave_lanes; lane++) {
    const LineShare *share = wave.shares[lane], *first = wave.shares[lane - lane % kLineLanes];
    if (!share != !first ||
        (share && share->address != first->address + lane % kLineLanes * sizeof(Vector))) {
      fault(CUDA_ERROR_LAUNCH_FAILED, "lane %u of the wave does not cover its part of a line", lane);
    }
  }
}

const Region* copy_region(uint64_t address) {
  std::lock_guard lock(driver_mutex);
  const Region* region = region_at(address);
  if (!region && machine_is("nvl72") && !reservation_at(address)) {
    // Grace's GPUs use the host's page tables.
    const uint64_t bytes = getpagesize(), page = address / bytes * bytes;
    return &block->known_regions.emplace_back(Region{
        Region::kRegistered, page, bytes, std::make_shared<Physical>(), reinterpret_cast<char*>(page), 1});
  }
  if (!region) return nullptr;
  Region& copy = block->known_regions.emplace_back(*region);
  copy.granted = region->is_open_to(block->device);
  copy.loses_reads = region->physical->device && loses_reads(block->device, *region->physical->device);
  return &copy;
}

__attribute__((noinline)) const Region* find_region(uint64_t address, uint32_t bytes) {
  if (uint64_t now = revocations; std::exchange(block->known_revocations, now) != now)
    block->known_regions.clear();
  for (const Region& region : block->known_regions) {
    if (region.contains(address, bytes)) return &region;
  }
  const Region* region = copy_region(address);
  if (!region || !region->contains(address, bytes)) {
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, "the %u bytes at %#llx are not mapped", bytes, u64(address));
  }
  if (!region->granted)
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, "this device has no access to the memory at %#llx", u64(address));
  if (region->physical->is_coarse && region->physical->device != &block->device) {
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, "%#llx is coarse-grained memory, which running kernels cannot share",
          u64(address));
  }
  const Device* owner = region->physical->device;
  if (owner && owner != &block->device && block->launch.may_overlap && !block->launch.is_remote) {
    // A real card would only be slow.
    fault(CUDA_ERROR_LAUNCH_FAILED,
          "it overlaps other kernels and uses another card, but shares their fences");
  }
  return region;
}

void fill_shared_memory_with_junk(const Function& function) {
  size_t start[2] = {function.shared_module, 0};
  if (function.shared_bytes) memset(__tls_get_addr(start), kJunk, function.shared_bytes);
}

}  // namespace

void run_block(const Launch& launch, uint32_t index) {
  const Function& function = *launch.function;
  Block state = {launch, *function.device, function.kernel->wave, !launch.may_overlap};
  fill_shared_memory_with_junk(function);
  // Every other block starts with its last lane, so that no kernel can rely on an order.
  static std::atomic<uint32_t> blocks_run;
  bool is_reversed = blocks_run++ % 2;
  Lane lanes[kMostThreads];
  for (uint32_t turn = 0; turn < launch.threads; turn++) {
    uint32_t thread = is_reversed ? launch.threads - 1 - turn : turn;
    lanes[thread] = {
        {thread, index, launch.threads, launch.blocks}, make_fibre(thread, run_lane), nullptr, false};
    state.ready.push(&lanes[thread]);
    state.waves[thread / state.wave_lanes].alive++;
  }
  state.barrier.alive = launch.threads;
  state.running = state.ready.pop();
  block = &state;
  switch_fibre(&state.thread, state.running->fibre);
  block = nullptr;
}

const Position& position() { return block->running->position; }

void* resolve(u64 address, u32 bytes, u32 alignment, Access access) {
  if (address & (alignment - 1))
    fault(CUDA_ERROR_MISALIGNED_ADDRESS, "%#llx is not aligned to %u bytes", address, alignment);
  if (!block->may_access)
    fault(CUDA_ERROR_LAUNCH_FAILED, "an overlapping kernel touches memory before await_previous_kernel");
  const Region* region = block->latest_region;
  if (!region || !region->contains(address, bytes) || block->known_revocations != revocations) {
    region = block->latest_region = find_region(address, bytes);
  }
  block->has_stored |= access != Access::kLoad;
  if (access == Access::kUpdate && region->physical->device != &block->device) {
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, "an atomic update at %#llx is not on this device's memory", address);
  }
  if (access == Access::kRelease && !region->physical->device) sanitizer::release(&sanitizer::known_to_host);
  static Vector lost[8];
  if (region->loses_reads && access == Access::kLoad) return lost;
  return region->host + (address - region->start);
}

void* resolve_any(u64 address, u32 bytes, Access access) {
  const Region* region = block->latest_region;
  if (!region || !region->contains(address, bytes)) {
    const auto is_known = [&](const Region& known) { return known.contains(address, bytes); };
    if (std::ranges::none_of(block->known_regions, is_known) && address % bytes == 0) {
      std::lock_guard lock(driver_mutex);
      if (!region_at(address) && !reservation_at(address)) return reinterpret_cast<void*>(address);
    }
  }
  return resolve(address, bytes, bytes, access);
}

// Like a card's clock, it has another origin than the host's.
u64 nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count() + (1ull << 60);
}

void stop(const char* message) { fault(CUDA_ERROR_ASSERT, "%s", message); }

void trap() { fault(CUDA_ERROR_LAUNCH_FAILED, "it has trapped"); }

bool vote_in_block(bool vote) { return arrive(block->barrier, vote); }
bool vote_in_team(u32 team, u32 threads, bool vote) {
  if (position().thread / threads != team) fault(CUDA_ERROR_LAUNCH_FAILED, "it is not of team %u", team);
  block->teams[team].alive = threads;
  return arrive(block->teams[team], vote);
}
u64 vote_in_wave(bool vote) { return arrive(join_wave(WaveOperation::kVote), vote); }

LineShare* const* gather_lines(WaveOperation operation, LineShare* share) {
  Wave& wave = join_wave(operation);
  wave.shares[block->running->position.thread % block->wave_lanes] = share->active ? share : nullptr;
  while (wave.arrived + 1 < wave.alive) {
    bool must_arrive_again = arrive(wave, false);
    if (!must_arrive_again) return nullptr;
  }
  open_barrier(wave);
  check_lines(wave);
  return wave.shares;
}

void poll() {
  block->polling.push(block->running);
  suspend_lane();
}

u64 converge() {
  Wave& wave = block->wave();
  if (!wave.gathering) wave.gathering = std::make_shared<Company>();
  Company& company = *(block->running->company = wave.gathering);
  company.lanes |= block->lane_bit();
  company.alive++;
  // This is no wait to back off from.
  block->has_stored = true;
  poll();
  if (wave.gathering.get() == &company) wave.gathering = nullptr;
  return company.lanes;
}

void sync_converged() { arrive(*block->running->company, false); }

void await_previous_kernel() { block->may_access = true; }

}  // namespace unisono::simulator

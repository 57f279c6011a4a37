// How every kernel begins and ends.
//
// A block that waits keeps its room on the GPU. If waiting blocks could fill the card, the block that they
// wait for might never start. So a launch's first block claims room for the others from what the process's
// running launches have left, and those that get none end at once. Any number of blocks can do a launch's
// work, and a communicator that is idle claims nothing.
#pragma once

#include "data/arithmetic.h"
#include "launch/hold.h"
#include "launch/waiting.h"

namespace unisono {

class Launch {
 public:
  // The whole block calls it, and it is a barrier. The launch moves the counter at `field` of the state,
  // whose earlier value `settle` makes a cursor of. It may run beside the end of the previous kernel, which
  // has by then done the same.
  template <class Settle>
  UNISONO_DEVICE Launch(const Context& context, u32 field, Settle settle) : context_(context) {
    static UNISONO_SHARED u64 shared_ticket;
    const u32 thread = arch::thread_index(), block = arch::block_index(), wanted = arch::grid_size();
    const u64 mailboxes = context.state + kState_mailboxes;
    if (block == 0 && thread < arch::kWave) {
      // A lane for each counter, so that they make one trip together.
      static UNISONO_SHARED u64 earlier[3];
      const u64 address =
          thread == 2 ? context.occupancy : context.state + (thread == 0 ? kState_calls : field);
      const u32 amount = thread == 2   ? wanted * context.block_room
                         : thread == 0 ? context.calls
                                       : context.advance;
      if (thread < 2u + claims_room()) earlier[thread] = arch::fetch_add(address, amount);
      arch::sync_wave();
      if (thread == 0) {
        const u32 blocks = claims_room() ? admit(wanted, u32(earlier[2])) : wanted;
        shared_ticket = blocks | earlier[0] % kCallNumbers << 8 | settle(earlier[1]) << kCursorShift;
      }
    } else if (thread == 0) {
      u64 ticket;
      while ((ticket = arch::exchange(mailboxes + 8 * block, 0)) == 0) arch::pause();
      shared_ticket = ticket;
    }
    arch::start_teams();
    ticket_ = shared_ticket;
    if (block == 0 && thread > 0 && thread < wanted) arch::exchange(mailboxes + 8 * thread, ticket_);
  }

  // The blocks that run. The others must end now.
  UNISONO_DEVICE u32 blocks() const { return u32(ticket_) % 256; }
  UNISONO_DEVICE bool is_admitted() const { return arch::block_index() < blocks(); }
  // The number of its first collective.
  UNISONO_DEVICE u32 call() const { return u32(ticket_) / 256 % kCallNumbers; }
  UNISONO_DEVICE u64 cursor() const { return ticket_ >> kCursorShift; }

  // Buffers may be touched only after this.
  UNISONO_DEVICE void begin() const {
    arch::await_previous_kernel();
    if (arch::thread_index() == 0) arch::add(context_.state + kState_active_blocks, 1);
  }

  // Thread 0 calls it once nothing that the block waits for can still lack room. Before that, the next kernel
  // could take the room that a peer needs.
  UNISONO_DEVICE void make_way() {
    if (has_made_way_) return;
    has_made_way_ = true;
    if (claims_room()) arch::add(context_.occupancy, 0 - u64(context_.block_room));
    arch::admit_next_kernel();
  }

  // The whole block calls it, and it is a barrier. After a failure one block holds the stream, and that one
  // gets true once the program has taken the failure. It then poisons the outputs, which no block is writing
  // any more.
  template <class Warn>
  UNISONO_DEVICE bool end(bool has_failed, Warn warn_peers) {
    const bool leads = arch::thread_index() == 0;
    const u64 state = context_.state;
    has_failed = arch::block_any(has_failed);
    if (leads) {
      make_way();
      arch::add(state + kState_active_blocks, ~0ull);
    }
    if (!has_failed || !arch::block_any(leads && arch::fetch_add(state + kState_holders, 1) == 0))
      return false;
    if (leads) {
      while (arch::load_relaxed(state + kState_active_blocks) != 0) arch::sleep();
      warn_peers();
      arch::fence();
      await_verdict(context_.hold);
      arch::store_relaxed(state + kState_holders, 0);
    }
    arch::sync_block();
    return true;
  }

 private:
  static constexpr u32 kCursorShift = 18;
  static_assert(256 * kCallNumbers == 1 << kCursorShift);

  // The host keeps room aside for first blocks.
  UNISONO_DEVICE bool claims_room() const { return arch::grid_size() > 1 && context_.block_room != 0; }

  // Gives the blocks that there is room for, and hands back the claim of the others.
  UNISONO_DEVICE u32 admit(u32 wanted, u32 occupied) const {
    const u32 each = context_.block_room;
    const i32 left = i32(context_.room) - i32(occupied);
    if (left >= i32(wanted * each)) return wanted;
    const u32 blocks = left > i32(each) ? left / each : 1;
    arch::add(context_.occupancy, 0 - u64((wanted - blocks) * each));
    return blocks;
  }

  const Context& context_;
  u64 ticket_;
  bool has_made_way_ = false;
};

// Copies the start of a launch's work to shared memory: from its arguments, or from the queue if it has one.
template <class Args>
UNISONO_DEVICE void fetch_words(const Args& args, u64* words, u32 most) {
  const u32 count = args.word_count < most ? args.word_count : most;
  UNISONO_NO_UNROLL
  for (u32 i = arch::thread_index(); i < count && args.queue == 0; i += arch::block_size())
    words[i] = arch::load_argument(args.words + i);
  if (args.queue == 0) return;
  arch::await_previous_kernel();
  UNISONO_NO_UNROLL
  for (u32 i = arch::thread_index(); i < count; i += arch::block_size())
    words[i] = arch::load<u64>(args.queue + 8 * i);
}

// Tells the host that the block has no more use for the queue. The whole block calls it.
template <class Args>
UNISONO_DEVICE void release_words(const Args& args) {
  if (args.acknowledgements == 0) return;
  arch::sync_block();
  if (arch::thread_index() == 0) arch::store_after_reads(args.acknowledgements + 8 * arch::block_index(), 1);
}

}  // namespace unisono

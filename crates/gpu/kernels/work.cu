// The kernel that serves everything: a group's collectives in order, and then all its transfers at once.

#include "direct.h"
#include "transfers.h"

namespace unisono {

// A wave that reads arguments waits for each of their lines in turn, so each wave takes one line.
UNISONO_DEVICE void fetch_from_arguments(const Work& work, Bench& bench) {
  const u32 lane = arch::thread_index() % arch::kWave, wave = arch::thread_index() / arch::kWave;
  if (lane >= 8) return;
  UNISONO_NO_UNROLL
  for (u32 i = 8 * wave + lane; i < work.word_count; i += arch::block_size() / arch::kWave * 8) {
    bench.words[i] = work.words[i];
  }
}

UNISONO_DEVICE void fetch_from_queue(const Work& work, Bench& bench) {
  const u32 count = work.word_count < kWorkWords ? work.word_count : kWorkWords;
  for (u32 i = arch::thread_index(); i < count; i += arch::block_size()) {
    bench.words[i] = arch::load<u64>(work.queue + 8 * i);
  }
}

// A rank may run fewer blocks than a call has channels. Every rank takes them in rising order, so the
// lowest unfinished channel is always running everywhere.
UNISONO_DEVICE bool run_collectives(const Work& work, Bench& bench, u64 round) {
  bool is_first = true;
  UNISONO_NO_UNROLL
  for (u32 index = 0; index < work.item_count; index++) {
    const Item& item = bench.at<Item>(work.items)[index];
    UNISONO_NO_UNROLL
    for (u32 channel = arch::block_index(); channel < item.channels; channel += arch::grid_size()) {
      if (!is_first) {
        arch::sync_block();
        round = arch::load<u64>(round_address(work.context, channel));
      }
      is_first = false;
      if (!Interpreter(work, bench, item, channel).run(round)) return false;
    }
  }
  return true;
}

UNISONO_KERNEL(unisono_work, Work, UNISONO_BLOCK) {
  static UNISONO_SHARED Bench bench;
  const Context& context = args.context;
  const TracedLaunch traced(context);

  if (args.direct.steps != 0 && run_direct(context, args.direct) && !hold_if_failed(context)) return;
  if (args.queue == 0) fetch_from_arguments(args, bench);
  arch::await_previous_kernel();
  if (args.queue != 0) fetch_from_queue(args, bench);
  const u64 round = arch::load<u64>(round_address(context, arch::block_index()));
  const bool failed = arch::block_any(arch::thread_index() == 0 && has_failed(context));

  if (!failed && run_collectives(args, bench, round) && args.pipes_in_use > 0) run_transfers(args, bench);

  if (hold_if_failed(context)) {
    for (u32 index = 0; index < args.item_count; index++) {
      const Item& item = bench.at<Item>(args.items)[index];
      poison(item.output, item.output_bytes, item.dtype);
    }
  }
  if (args.acknowledgements != 0) {
    arch::sync_block();
    if (arch::thread_index() == 0)
      arch::store_after_reads(args.acknowledgements + 8 * arch::block_index(), 1);
  }
}

}  // namespace unisono

// Tiny kernels, sound and unsound, that exercise the simulator.
#include "unisono/arch.h"

using namespace unisono;
using namespace unisono::arch;

struct Args {
  u64 data, flag, value;
};

UNISONO_DEVICE void await_value(u64 flag, u64 value) {
  while (load_acquire(flag) < value) pause();
}

UNISONO_KERNEL(add, Args, 64) {
  u64 word = args.data + 8 * (block_index() * block_size() + thread_index());
  store<u64>(word, load<u64>(word) + args.value);
}

UNISONO_KERNEL(add_after_previous, Args, 64) {
  await_previous_kernel();
  fetch_add(args.data, args.value);
}

UNISONO_KERNEL(spin, Args, 128) { await_value(args.flag, 1); }

// Ends only if every block is resident at once, or `flag` is set.
UNISONO_KERNEL(meet, Args, 1) {
  fetch_add(args.data, 1);
  while (load_relaxed(args.data) < grid_size() && !load_relaxed(args.flag)) pause();
}

// The threads from `value` on return at once. Of the others, those in thread 40's wave are counted.
UNISONO_KERNEL(votes, Args, 128) {
  UNISONO_SHARED u64 seen[128];
  if (thread_index() >= args.value) return;
  seen[thread_index()] = wave_any(thread_index() == 40);
  bool any = block_any(thread_index() == 70), none = block_any(false);
  if (thread_index() != 0) return;
  u64 lanes = 0;
  for (u32 i = 0; i < args.value; i++) lanes += seen[i];
  store<u64>(args.data, lanes);
  store<u64>(args.data + 8, any && !none);
  store<u64>(args.data + 16, seen[127]);
}

UNISONO_KERNEL(split_barrier, Args, 32) {
  if (thread_index() == 0) {
    sync_block();
  } else {
    wave_any(false);
  }
}

// Two ranks, numbered by `value`, take turns to add to a buffer.
UNISONO_KERNEL(take_turns, Args, 128) {
  u64 word = args.data + 8 * thread_index();
  for (u64 turn = args.value; turn < 100; turn += 2) {
    if (thread_index() == 0) await_value(args.flag, turn);
    sync_block();
    store<u64>(word, load<u64>(word) + 1);
    sync_block();
    if (thread_index() == 0) store_release(args.flag, turn + 1);
  }
}

// Block 0 sends numbered lines through `data`, from 80 of its threads. Block 1 adds up what arrives.
UNISONO_KERNEL(lines, Args, 128) {
  if (thread_index() >= 80) return;
  u64 share = args.data + 16 * thread_index();
  bool active = thread_index() >= 8, has_flag = thread_index() % 8 == 7;
  for (u32 round = 1; round <= args.value; round++) {
    if (block_index() == 0) {
      await_value(args.flag, round - 1);
      store_line(active, share, {{round, 0, 0, round}});
      continue;
    }
    Vector got = {};
    load_line(active, share, got.word);
    while (wave_any(active && has_flag && got.word[3] != round)) {
      pause();
      load_line(active, share, got.word);
    }
    fetch_add(args.flag + 8, got.word[0]);
    sync_block();
    if (thread_index() == 0) store_after_reads(args.flag, round);
  }
}

// Replaces each of `value` floats by its float16, its bfloat16, and that float16 widened again.
UNISONO_KERNEL(convert, Args, 1) {
  for (u64 word = args.data; word < args.data + 8 * args.value; word += 8) {
    float wide = load<float>(word);
    u32 half = narrow_f16({0, wide}) >> 16;
    store<u32>(word, half | narrow_bf16({0, wide}));
    store<float>(word + 4, widen_f16(half).low);
  }
}

// Passes a token `value` times round a ring of 8 ranks, in each block. `data` is this rank's number.
UNISONO_KERNEL(ring, Args, 128) {
  u64 token = args.flag + 8 * block_index();
  for (u64 turn = args.data; turn < 8 * args.value; turn += 8) {
    await_value(token, turn);
    sync_block();
    if (thread_index() == 0) store_release(token, turn + 1);
  }
}

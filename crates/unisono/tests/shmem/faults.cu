// Kernels that wait in vain, make mistakes, and print.
#include "prelude.h"

UNISONO_KERNEL(wait, Arguments, 128) {
  Context(args.pe).wait_until(reinterpret_cast<i32*>(args.words[0]), Compare::kLess, -3);
}

UNISONO_KERNEL(barrier, Arguments, 128) { Context(args.pe).block().barrier(); }

UNISONO_KERNEL(set, Arguments, 128) {
  Context(args.pe).on(args.words[2]).set(reinterpret_cast<i32*>(args.words[0]), 1, args.words[1]);
}

UNISONO_KERNEL(greet, Arguments, 128) {
  const Context context(args.pe);
  context.print("hello from ", context.pe(), '/', thread_in_grid(), " of ", grid_threads(), ": ", -1, ' ',
                0.5f);
}

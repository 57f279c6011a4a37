// Stacks that one thread switches between by hand, with no system call.
#pragma once

#include <cstdint>

namespace unisono::simulator {

// A suspended fibre's stack pointer. Its registers lie on its stack.
using Fibre = void*;

// Prepares this thread's `index`th stack to run `start`, which must not return.
Fibre make_fibre(uint32_t index, void (*start)());

extern "C" __attribute__((visibility("hidden"))) void switch_fibre(Fibre* suspended, Fibre next);

}  // namespace unisono::simulator

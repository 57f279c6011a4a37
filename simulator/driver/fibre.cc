// Allocates fibres' stacks, and saves and restores the registers that a call must preserve.
#include "fibre.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "device.h"

namespace unisono::simulator {
namespace {

#if defined(__x86_64__)
// Six registers, the return address, and a word that aligns the stack as a call would.
constexpr size_t kFrameWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
  .globl switch_fibre
  .hidden switch_fibre
switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr size_t kFrameWords = 20, kReturnWord = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .globl switch_fibre
  .hidden switch_fibre
switch_fibre:
  sub sp, sp, 160
  stp x19, x20, [sp]; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]
  stp x25, x26, [sp, 48]; stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]
  ldp x25, x26, [sp, 48]; ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret
  .popsection
)");
#else
#error "the simulator runs on x86-64 and AArch64"
#endif

// The sanitizer writes its reports on these stacks. Pages that are never touched cost nothing.
constexpr size_t kStackBytes = 256 << 10;

char* allocate_stack() {
  void* stack =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, getpagesize(), PROT_NONE) != 0) {
    perror("simulated driver: cannot allocate a lane's stack");
    abort();
  }
  return static_cast<char*>(stack);
}

}  // namespace

Fibre make_fibre(uint32_t index, void (*start)()) {
  // On the heap, since a library that is opened late has little room for thread-local variables.
  thread_local char** stacks = new char*[kMostThreads]();
  if (!stacks[index]) stacks[index] = allocate_stack();
  // Staggered, or the tops of all the stacks would compete for the same cache sets.
  void** frame = reinterpret_cast<void**>(stacks[index] + kStackBytes - index * 320) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kReturnWord] = reinterpret_cast<void*>(start);
  return frame;
}

}  // namespace unisono::simulator

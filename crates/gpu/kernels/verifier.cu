// The kernels that write exact test data to device memory, and check device memory against it.

#include "verifier_rules.h"

namespace unisono::verifier {

// `KernelArgs` in the numeric crate's `exact/recipe.rs`.
struct VerifierArgs {
  Recipe recipe;
  u64 first;    // The index, in the recipe's sequence, of the buffer's first element.
  u64 address;  // Aligned to the element.
  u64 count;
  u64 result;  // Two words: the number of wrong elements, and the least index among them.
};

static_assert(sizeof(VerifierArgs) == 120, "the host passes this many bytes");

UNISONO_DEVICE u64 first_index() {
  return u64(arch::block_index()) * arch::block_size() + arch::thread_index();
}
UNISONO_DEVICE u64 grid_threads() { return u64(arch::grid_size()) * arch::block_size(); }

UNISONO_DEVICE u64 load_element(const VerifierArgs& args, u64 index) {
  switch (args.recipe.width) {
    case 8:
      return arch::load<u8>(args.address + index);
    case 16:
      return arch::load<u16>(args.address + 2 * index);
    case 32:
      return arch::load<u32>(args.address + 4 * index);
    default:
      return arch::load<u64>(args.address + 8 * index);
  }
}

UNISONO_DEVICE void store_element(const VerifierArgs& args, u64 index, u64 bits) {
  switch (args.recipe.width) {
    case 8:
      return arch::store<u8>(args.address + index, u8(bits));
    case 16:
      return arch::store<u16>(args.address + 2 * index, u16(bits));
    case 32:
      return arch::store<u32>(args.address + 4 * index, u32(bits));
    default:
      return arch::store<u64>(args.address + 8 * index, bits);
  }
}

UNISONO_KERNEL(unisono_fill, VerifierArgs, 256) {
  for (u64 index = first_index(); index < args.count; index += grid_threads()) {
    store_element(args, index, element(args.recipe, args.first + index));
  }
}

UNISONO_KERNEL(unisono_check, VerifierArgs, 256) {
  u64 wrong = 0;
  u64 first_wrong = 0;
  for (u64 index = first_index(); index < args.count; index += grid_threads()) {
    if (load_element(args, index) == element(args.recipe, args.first + index)) continue;
    if (wrong == 0) first_wrong = index;
    wrong++;
  }
  if (wrong != 0) {
    arch::fetch_add(args.result, wrong);
    arch::fetch_min(args.result + 8, first_wrong);
  }
}

}  // namespace unisono::verifier

// Runs one block of a kernel on the calling thread.
#pragma once

#include <string>

#include "device.h"
#include "unisono/arch.h"

namespace unisono::simulator {

struct Function {
  Device* device;
  std::string name;
  const Kernel* kernel;
  size_t shared_module, shared_bytes;  // UNISONO_SHARED variables are the module's thread-local storage.
};

struct Launch {
  std::shared_ptr<const Function> function;
  uint32_t blocks, threads;
  bool may_overlap;
  bool is_remote;  // Its memory synchronisation domain.
  std::vector<Vector> arguments;
};

void run_block(const Launch& launch, uint32_t index);

}  // namespace unisono::simulator

// The shape of every entry point of the simulated HIP runtime.
//
// The cards, memory, streams and kernels are those of ../driver, whose CUDA calls are hidden in this library.
// These files add what HIP does differently, and where ROCm 6 and 7 differ they take the stricter.
#pragma once

#include <hip/hip_runtime_api.h>

#include "../driver/entry.h"

namespace unisono::simulator::hip {

// Starts the runtime if need be, gives the thread device 0 if it has none, and keeps a failure as the
// thread's last error.
hipError_t translate(const std::function<CUresult()>& body);

// The same, for a body that works on the driver's own state.
inline hipError_t locked(const std::function<void()>& body, const char* name = __builtin_FUNCTION()) {
  return translate([&] { return entry(body, name); });
}

// Whether SIMULATED_FINE_GRAIN has this value.
inline bool fine_grain_is(std::string_view value) {
  const char* setting = getenv("SIMULATED_FINE_GRAIN");
  return setting && setting == value;
}

// Makes calls in order, until one fails.
template <class... Calls>
CUresult in_order(Calls... calls) {
  CUresult status = CUDA_SUCCESS;
  (((status = calls()) == CUDA_SUCCESS) && ...);
  return status;
}

// HIP's handles, addresses and enumerations are CUDA's under other types.
template <class To, class From>
To convert(From from) {
  return (To)from;
}

template <class... Parameters, class... Arguments>
hipError_t forward(CUresult (*function)(Parameters...), Arguments... arguments) {
  return translate([&] { return function(convert<Parameters>(arguments)...); });
}

}  // namespace unisono::simulator::hip

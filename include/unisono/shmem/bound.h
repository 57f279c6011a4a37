// Gives each module a Pe of its own, which the library fills in, since the vendors' calls take none.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__) || defined(UNISONO_SIMULATOR)
#define UNISONO_HAS_DEVICE_CODE 1
#include "unisono/shmem.h"
#endif

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__) || defined(UNISONO_SIMULATOR)
// Run-time compilers have no standard headers.
using size_t = decltype(sizeof(0));
using ptrdiff_t = long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
#if defined(__HIPCC_RTC__)
// As ROCm 6's own declarations have them.
using int64_t = long long;
using uint64_t = unsigned long long;
#else
using int64_t = long;
using uint64_t = unsigned long;
#endif
#else
#define UNISONO_HAS_HOST_CODE 1
#include <stddef.h>
#include <stdint.h>

#include "unisono/shmem/host.h"
#endif

#if defined(UNISONO_HAS_DEVICE_CODE) && (!defined(UNISONO_HAS_HOST_CODE) || defined(UNISONO_SHMEM_MODULE))
// The program loads this module itself, and passes it to unisono_shmem_bind_module.
extern "C" {
UNISONO_CONSTANT unisono::shmem::Pe unisono_shmem_pe = {unisono::shmem::kVersion, 0, 0, 0, 0, 0, 0, 0, 0, 0};
}
#elif defined(UNISONO_HAS_DEVICE_CODE)
namespace {

UNISONO_CONSTANT unisono::shmem::Pe unisono_shmem_pe = {unisono::shmem::kVersion, 0, 0, 0, 0, 0, 0, 0, 0, 0};

// Each translation unit announces itself, so a program needs no relocatable device code.
struct UnisonoShmemUnit {
  static int bind(const unisono::shmem::Pe* pe) {
    return unisono::arch::write_constant(unisono_shmem_pe, *pe);
  }
  UnisonoShmemUnit() { unisono_shmem_attach(unisono::shmem::kVersion, bind); }
  ~UnisonoShmemUnit() { unisono_shmem_detach(bind); }
} unisono_shmem_unit;

}  // namespace
#endif

#define UNISONO_IN_KERNEL(scope, team) \
  ::unisono::shmem::Calls<::unisono::shmem::Scope::scope>(unisono_shmem_pe, team, 0, true)

// The context for a call that both the host and a single thread can make.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || !defined(UNISONO_HAS_HOST_CODE)
#define UNISONO_HERE(team) UNISONO_IN_KERNEL(kThread, team)
#else
#define UNISONO_HERE(team) ::unisono::shmem::Host(team)
#endif

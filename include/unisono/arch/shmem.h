// Picks the architecture's operations for one-sided calls, which go beyond those of arch.h.
#pragma once

#include "unisono/arch.h"
#include "unisono/shmem/layout.h"

#if defined(UNISONO_SIMULATOR)
#include "unisono/arch/simulator_shmem.h"
#elif defined(__HIP__)
#include "unisono/arch/hip_shmem.h"
#elif defined(__CUDACC__)
#include "unisono/arch/cuda_shmem.h"
#endif

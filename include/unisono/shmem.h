// One-sided calls from inside a kernel: see shmem/context.h. It needs C++17, and no other headers.
//
//   __global__ void greet(const __grid_constant__ unisono::shmem::Pe pe, float* inbox, const float* mine,
//   u64* flag) {
//     unisono::shmem::Context context(pe);
//     int next = (context.pe() + 1) % context.pes();
//     context.block().put_signal(inbox, mine, 1024, flag, 1, unisono::shmem::Atomic::kSet, next);
//     context.wait_until(flag, unisono::shmem::Compare::kEqual, 1);
//   }
//
// Each call checks its PE, its context, and that a remote address is in the heap's range. With
// UNISONO_SHMEM_CHECKS defined, it must be in the part that has memory, as must a word that is waited for.
#pragma once

#include "unisono/shmem/context.h"

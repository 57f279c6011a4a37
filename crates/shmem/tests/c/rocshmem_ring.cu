// A program as rocSHMEM's users write them, for hipcc.
#include <hip/hip_runtime.h>

#include <rocshmem/rocshmem.hpp>

using namespace rocshmem;

__global__ void pass_on(int* inbox, const int* outbox, uint64_t* flag) {
  __shared__ rocshmem_ctx_t ctx;
  rocshmem_wg_ctx_create(ROCSHMEM_CTX_WG_PRIVATE, &ctx);
  const int next = (rocshmem_my_pe() + 1) % rocshmem_n_pes();
  rocshmem_ctx_int_put_signal_wg(ctx, inbox, outbox, 64, flag, 1, ROCSHMEM_SIGNAL_ADD, next);
  if (threadIdx.x < warpSize) rocshmem_int_put_wave(inbox + 64, outbox, 64, next);
  if (threadIdx.x == 0) rocshmem_ulong_wait_until(flag, ROCSHMEM_CMP_EQ, 1);
  rocshmem_wg_ctx_destroy(&ctx);
}

int main() {
  rocshmem_init();
  int* ints = static_cast<int*>(rocshmem_calloc(192, sizeof(int)));
  pass_on<<<1, 256>>>(ints, ints + 128, static_cast<uint64_t*>(rocshmem_calloc(1, 8)));
  const hipError_t status = hipDeviceSynchronize();
  rocshmem_finalize();
  return status;
}

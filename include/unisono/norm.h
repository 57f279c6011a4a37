/* An all-reduce that ends in a residual and an RMSNorm. unisono's libnccl has it, on any of its
 * communicators. */
#ifndef UNISONO_NORM_H
#define UNISONO_NORM_H

#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  size_t size;
  /* Added to a row's mean square. It must be the same on every rank. */
  float epsilon;
  /* Added to every weight. */
  float weightBias;
  /* Unless it is null, it gets the output over a scale, as ncclFloat8e4m3. */
  void* quantized;
  /* On the device. One scale to read, or with scalesRows one for each row to write. */
  float* scales;
  int scalesRows;
} unisonoRmsNorm_t;

#define UNISONO_RMS_NORM_INITIALIZER {sizeof(unisonoRmsNorm_t), 1e-6f, 0.0f, NULL, NULL, 0}

/* Adds the sum of all ranks' inputs to the residual, and writes the RMSNorm of each of its rows, times the
 * weight, to the output. That may be the input.
 *
 * The type is ncclBfloat16, ncclFloat16 or ncclFloat32, and rowLength is a multiple of 8 up to 32768. */
ncclResult_t unisonoAllReduceRmsNorm(const void* input, void* residual, const void* weight, void* output,
                                     size_t rows, size_t rowLength, ncclDataType_t datatype,
                                     const unisonoRmsNorm_t* norm, ncclComm_t comm, ncclStream_t stream);

#ifdef __cplusplus
}
#endif

#endif

// Uses every GPU that it is shown, and prints a line for each: its card, and its memory.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1)))
#define OK(call) EXPECT((int)(call) == 0)

cudaError_t PROPERTIES(struct cudaDeviceProp*, int);

static void list_nvml(void) {
  void* nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  int (*count)(unsigned*) = dlsym(nvml, "nvmlDeviceGetCount_v2");
  int (*find)(unsigned, char**) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
  int (*memory)(char*, size_t*) = dlsym(nvml, "nvmlDeviceGetMemoryInfo");
  EXPECT(dlsym(nvml, "nvmlDeviceGetIndex") == NULL && dlerror() != NULL);
  unsigned gpus;
  char* handle;
  size_t figures[3] = {0};
  OK(count(&gpus));
  for (unsigned gpu = 0; gpu < gpus; gpu++) {
    OK(find(gpu, &handle) || memory(handle, figures));
    printf("nvml %s %zu\n", handle + strlen(handle) - 2, figures[0]);
  }
  EXPECT(find(gpus, &handle) == 2);
}

// Memory for a GPU that is not the current one, as PyTorch makes its expandable segments.
static void map_memory(int gpu) {
  __typeof__(&cuMemCreate) create;
  OK(cudaGetDriverEntryPointByVersion("cuMemCreate", (void**)&create, 12000, 0, NULL));
  CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu}};
  CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle;
  CUdeviceptr address;
  size_t page;
  struct cudaPointerAttributes attributes;
  OK(cuMemGetAllocationGranularity(&page, &properties, 0) || create(&handle, page, &properties, 0));
  OK(cuMemAddressReserve(&address, page, 0, 0, 0) || cuMemMap(address, page, 0, handle, 0));
  OK(cuMemSetAccess(address, page, &access, 1) || cudaPointerGetAttributes(&attributes, (void*)address));
  EXPECT(attributes.device == gpu);
}

// The first and the last GPU are on one card, and so have the same default stream.
static void all_reduce(int gpus, float** buffers) {
  ncclComm_t comms[8];
  CUstream streams[8] = {NULL};
  OK(ncclCommInitAll(comms, gpus, NULL) || ncclGroupStart());
  for (int gpu = 0, found; gpu < gpus; gpu++) {
    OK(cudaSetDevice(gpu));
    if (gpu == 1) OK(cuStreamCreate(&streams[gpu], CU_STREAM_NON_BLOCKING));
    OK(cuMemcpyHtoD((CUdeviceptr)buffers[gpu], &(float){gpu + 1}, sizeof(float)));
    OK(ncclAllReduce(buffers[gpu], buffers[gpu], 1, ncclFloat, ncclSum, comms[gpu], streams[gpu]));
    EXPECT(ncclCommCuDevice(comms[gpu], &found) == ncclSuccess && found == gpu);
  }
  OK(ncclGroupEnd());
  for (int gpu = 0; gpu < gpus; gpu++) {
    float sum;
    OK(cudaSetDevice(gpu) || cuStreamSynchronize(streams[gpu]));
    EXPECT(cuMemcpyDtoH(&sum, (CUdeviceptr)buffers[gpu], sizeof sum) == 0 && sum == gpus * (gpus + 1) / 2);
  }
}

int main(int count, char** arguments) {
  list_nvml();
  // As a launcher or a script does, after the process has started.
  if (count > 1) setenv("CUDA_VISIBLE_DEVICES", arguments[1], 1);
  int gpus, found;
  struct cudaPointerAttributes attributes;
  if (cudaGetDeviceCount(&gpus) == cudaErrorNoDevice) return 0;
  EXPECT(cuDeviceGetCount(&found) == 0 && found == gpus);
  float* buffers[8];
  for (int gpu = 0; gpu < gpus; gpu++) {
    struct cudaDeviceProp properties;
    OK(cudaSetDevice(gpu) || PROPERTIES(&properties, gpu) || cudaMalloc((void**)&buffers[gpu], 256));
    EXPECT(cudaGetDevice(&found) == 0 && found == gpu && cuCtxGetDevice(&found) == 0 && found == gpu);
    EXPECT(cuDeviceCanAccessPeer(&found, gpu, 0) == 0 && found == (gpu != 0));
    printf("cuda %02x %zu\n", properties.uuid.bytes[15], properties.totalGlobalMem);
  }
  for (int gpu = 0; gpu < gpus; gpu++) {
    EXPECT(cudaPointerGetAttributes(&attributes, buffers[gpu] + 1) == 0 && attributes.device == gpu);
    map_memory(gpu);
  }
  EXPECT(cudaSetDevice(gpus) == cudaErrorInvalidDevice &&
         cuDeviceGet(&found, gpus) == CUDA_ERROR_INVALID_DEVICE);
  EXPECT(cudaGetDevice(&found) == 0 && found == gpus - 1);
  if (count == 1) all_reduce(gpus, buffers);
}

// The few functions of CUDA's runtime and of NVML that the tests call, over the simulated driver.
// Like NVIDIA's, they look the driver's functions up at run time.
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define DRIVER(name) ((__typeof__(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), TEXT(name)))
#define TEXT(name) #name

enum { MEMORY = 600 };

#ifdef RUNTIME
int cudaGetDeviceCount(int* count) { return DRIVER(cuInit)(0) ?: DRIVER(cuDeviceGetCount)(count); }

int cudaSetDevice(int device) {
  CUcontext context;
  return DRIVER(cuDevicePrimaryCtxRetain)(&context, device) ?: DRIVER(cuCtxSetCurrent)(context);
}

int cudaGetDevice(int* device) { return DRIVER(cuCtxGetDevice)(device); }
int cudaMalloc(CUdeviceptr* address, size_t bytes) { return DRIVER(cuMemAlloc)(address, bytes); }

int cudaPointerGetAttributes(int* attributes, CUdeviceptr address) {
  return DRIVER(cuPointerGetAttribute)(&attributes[1], CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
}

int PROPERTIES(char* properties, int device) {
  memcpy(properties + 288, &(size_t){MEMORY}, sizeof(size_t));
  return DRIVER(cuDeviceGetUuid)((CUuuid*)(properties + 256), device);
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return 0;
}
#else
// A handle is its card's UUID.
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 9, 0; }
int nvmlDeviceGetHandleByIndex_v2(void) { return 2; }
int nvmlDeviceGetHandleByUUID(const char* uuid, char** handle) { return *handle = strdup(uuid), 0; }
int nvmlDeviceGetUUID(char* handle, char* uuid) { return strcpy(uuid, handle), 0; }
int nvmlDeviceGetMemoryInfo(char* handle, size_t* figures) { return figures[0] = MEMORY, !handle; }
#endif

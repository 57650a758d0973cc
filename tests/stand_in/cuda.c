// libcuda, the driver. Memory and copies are real, and everything is done by the time it returns.
#include <cuda.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

enum { ALIGNMENT = 256, GRANULARITY = 2 << 20, GLOBAL_BYTES = 1 << 16, HIGHEST_PRIORITY = -5 };

// Devices

CUresult cuInit(unsigned flags) { return visible_gpus() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_RELEASE, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = visible_gpus(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice _) { return *bytes = MEMORY_BYTES, CUDA_SUCCESS; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice a, CUdevice b) { return *can = 1, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  return snprintf(name, size, GPU_NAME), CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *bus, int size, CUdevice device) {
  return snprintf(bus, size, BUS_FORMAT, numbers[device] + 1), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  static const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
      [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = CAPABILITY_MAJOR,
      [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = MULTIPROCESSORS,
      [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = WARP_THREADS,
      [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = BLOCK_THREADS,
      [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X] = BLOCK_THREADS,
      [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y] = BLOCK_THREADS,
      [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z] = BLOCK_DEPTH,
      [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT_MAX,
      [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = GRID_HEIGHT,
      [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = GRID_HEIGHT,
      [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = MULTIPROCESSOR_THREADS,
      [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = MULTIPROCESSOR_BLOCKS,
      [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = REGISTERS,
      [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = REGISTERS,
      [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = BLOCK_SHARED_BYTES,
      [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = BLOCK_SHARED_BYTES_OPT_IN,
      [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = MULTIPROCESSOR_SHARED_BYTES,
      [CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK] =
          MULTIPROCESSOR_SHARED_BYTES - BLOCK_SHARED_BYTES_OPT_IN,
      [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = L2_BYTES,
      [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = CLOCK_KHZ,
      [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = MEMORY_CLOCK_KHZ,
      [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = MEMORY_BUS_BITS,
      [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
      [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
  };
  return *value = attribute < CU_DEVICE_ATTRIBUTE_MAX ? values[attribute] : 0, CUDA_SUCCESS;
}

// Contexts. Each device has one, which is the address of its entry here.

static char contexts[GPUS];
static __thread int has_context;

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  return *flags = 0, *active = counts[numbers[device]].contexts, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  counts[numbers[device]].contexts = 1;
  return *context = (CUcontext)&contexts[device], CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  has_context = context != NULL;
  return current_ordinal = context ? (char *)context - contexts : 0, CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return *context = has_context ? (CUcontext)&contexts[current_ordinal] : NULL, CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return *device = current_ordinal, CUDA_SUCCESS; }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  return *least = 0, *greatest = HIGHEST_PRIORITY, CUDA_SUCCESS;
}

// Memory

typedef struct {
  void *block;
  size_t bytes;
  int gpu;
} Allocation;  // It lies just before the address that is given out.

static void *zeros(size_t bytes) {
  char *block = calloc(1, bytes + 2 * ALIGNMENT);
  char *aligned = block + 2 * ALIGNMENT - (uintptr_t)block % ALIGNMENT;
  ((Allocation *)aligned)[-1] = (Allocation){block, bytes, current_gpu()};
  return aligned;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
  *available = MEMORY_BYTES - bytes_of_other_processes(current_gpu());
  return *total = MEMORY_BYTES, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  char *made = zeros(bytes);
  if (bytes == sizeof(_Bool)) *made = 1;  // So a flag that a kernel should have set says "true".
  return COUNT(allocated_bytes, bytes), *address = (CUdeviceptr)made, CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  if (address) {
    Allocation freed = ((Allocation *)address)[-1];
    __sync_fetch_and_sub(&counts[freed.gpu].allocated_bytes, freed.bytes);
    free(freed.block);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
  return *address = zeros(bytes), CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
  return *address = (CUdeviceptr)zeros(bytes), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  return COUNT(allocated_bytes, bytes), *handle = (uintptr_t)new_handle(), CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  return *bytes = GRANULARITY, CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return *(void **)value = &contexts[current_ordinal], CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return *(CUmemorytype *)value = CU_MEMORYTYPE_DEVICE, CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return *(int *)value = current_ordinal, CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

// Copies

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  return COUNT(bytes_from_host, bytes), memcpy((void *)to, from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  COUNT(copies_to_host, 1), COUNT(bytes_to_host, bytes);
  return memcpy(to, (void *)from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return cuMemcpyHtoD(to, from, bytes);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return cuMemcpyDtoH(to, from, bytes);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return COUNT(bytes_from_gpus, bytes), memmove((void *)to, (void *)from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return memset((void *)to, value, count), CUDA_SUCCESS;
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  for (size_t i = 0; i < count; i++) ((unsigned *)to)[i] = value;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return cuMemsetD8(to, value, count);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return cuMemsetD32(to, value, count);
}

// Streams, modules and kernels

MAKES_A_HANDLE(cuStreamCreate)
MAKES_A_HANDLE(cuStreamCreateWithPriority)
MAKES_A_HANDLE(cuEventCreate)
MAKES_A_HANDLE(cuGraphCreate)
MAKES_A_HANDLE(cuMemRetainAllocationHandle)
MAKES_A_HANDLE(cuModuleLoadData)
MAKES_A_HANDLE(cuModuleLoadDataEx)
MAKES_A_HANDLE(cuModuleLoadFatBinary)
MAKES_A_HANDLE(cuModuleGetFunction)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  return function(argument), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return *status = CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  return *milliseconds = 1, CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) {
  if (address) *address = (CUdeviceptr)zeros(GLOBAL_BYTES);
  if (bytes) *bytes = GLOBAL_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? BLOCK_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  return *blocks = MULTIPROCESSOR_THREADS / BLOCK_THREADS, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function,
                                                              int threads, size_t shared_bytes,
                                                              unsigned flags) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  return *name = "an error of the stand-in", CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

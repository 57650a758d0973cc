// libcudart, the runtime, through which TensorFlow launches the kernels that were built with it.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <limits.h>

#include "stand_in.h"

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_RELEASE, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDA_RELEASE, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = visible_gpus(), cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = current_ordinal, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, device);  // As it does from CUDA 12 on.
  return cuCtxSetCurrent(context), cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  return cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = GPU_NAME,
      .major = CAPABILITY_MAJOR,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP_THREADS,
      .maxThreadsPerBlock = BLOCK_THREADS,
      .maxThreadsDim = {BLOCK_THREADS, BLOCK_THREADS, BLOCK_DEPTH},
      .maxGridSize = {INT_MAX, GRID_HEIGHT, GRID_HEIGHT},
      .maxThreadsPerMultiProcessor = MULTIPROCESSOR_THREADS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = BLOCK_SHARED_BYTES,
      .sharedMemPerMultiprocessor = MULTIPROCESSOR_SHARED_BYTES,
      .totalGlobalMem = MEMORY_BYTES,
      .l2CacheSize = L2_BYTES,
      .clockRate = CLOCK_KHZ,
      .memoryClockRate = MEMORY_CLOCK_KHZ,
      .memoryBusWidth = MEMORY_BUS_BITS,
  };
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  return cuMemAlloc((CUdeviceptr *)address, bytes), cudaSuccess;
}

// TensorFlow's kernels use these two within one GPU.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream), cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  return cuMemsetD8((CUdeviceptr)to, value, bytes), cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = BLOCK_THREADS,
      .ptxVersion = 10 * CAPABILITY_MAJOR,
      .binaryVersion = 10 * CAPABILITY_MAJOR,
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function,
                                                          int threads, size_t shared_bytes) {
  return *blocks = MULTIPROCESSOR_THREADS / BLOCK_THREADS, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks,
                                                                   const void *function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

void *__cudaRegisterFatBinary(void *code) { return new_handle(); }

MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaGetFuncBySymbol)
LAUNCHES(cudaLaunchKernel)
DESCRIBES_AN_ERROR(cudaGetErrorName)
DESCRIBES_AN_ERROR(cudaGetErrorString)

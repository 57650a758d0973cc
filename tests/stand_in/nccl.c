// libnccl. Nothing is sent or summed: each member gets its own input back.
#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stand_in.h"

struct ncclComm {
  int size;
};

DESCRIBES_AN_ERROR(ncclGetErrorString)
DESCRIBES_AN_ERROR(ncclGetLastError)

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {  // TensorFlow finds a group again by it.
  return getentropy(id, sizeof *id) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  *made = new_handle();
  return (*made)->size = size, ncclSuccess;
}

static size_t item_bytes(ncclDataType_t type) {
  static const size_t sizes[ncclNumTypes] = {
      [ncclInt8] = 1,   [ncclUint8] = 1,   [ncclFloat16] = 2, [ncclInt32] = 4,
      [ncclUint32] = 4, [ncclFloat32] = 4, [ncclInt64] = 8,   [ncclUint64] = 8,
      [ncclFloat64] = 8,
  };
  return sizes[type] ? sizes[type] : 2;  // bfloat16, which not every nccl.h declares in C.
}

static ncclResult_t exchange(const void *from, void *to, size_t bytes, int copies) {
  const char *fault = getenv("STAND_IN_NCCL");
  if (fault && !strcmp(fault, "fails")) return ncclUnhandledCudaError;
  while (fault && !strcmp(fault, "hangs")) pause();
  COUNT(nccl_calls, 1), COUNT(nccl_bytes, bytes);
  for (int i = 0; i < copies; i++) memmove((char *)to + i * bytes, from, bytes);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t sum, ncclComm_t group, cudaStream_t stream) {
  return exchange(from, to, count * item_bytes(type), 1);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t sum, ncclComm_t group, cudaStream_t stream) {
  return exchange(from, to, count * item_bytes(type), 1);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t group, cudaStream_t stream) {
  return exchange(from, to, count * item_bytes(type), group->size);
}

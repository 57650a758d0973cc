// What the stand-ins for NVIDIA's libraries share. See README.md.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MIB ((size_t)1 << 20)

// The machine has four of these.
#define GPU_NAME "Stand-in A100"
#define BUS_FORMAT "0000:%02X:00.0"  // Of the GPU's number plus 1.
#define UUID_FORMAT "GPU-0000000%d-0000-0000-0000-000000000000"
#define MEMORY_BYTES memory_bytes()
enum {
  GPUS = 4,
  CUDA_RELEASE = 12090,
  CAPABILITY_MAJOR = 8,
  MULTIPROCESSORS = 108,
  WARP_THREADS = 32,
  BLOCK_THREADS = 1024,
  BLOCK_DEPTH = 64,
  GRID_HEIGHT = 65535,
  MULTIPROCESSOR_THREADS = 2048,
  MULTIPROCESSOR_BLOCKS = 32,
  REGISTERS = 65536,
  BLOCK_SHARED_BYTES = 48 << 10,
  BLOCK_SHARED_BYTES_OPT_IN = 163 << 10,
  MULTIPROCESSOR_SHARED_BYTES = 164 << 10,
  L2_BYTES = 40 << 20,
  CLOCK_KHZ = 1410000,
  MEMORY_CLOCK_KHZ = 1215000,
  MEMORY_BUS_BITS = 5120,
};

// For each GPU of the machine, whether it is visible or not. __init__.py reads them in this order.
typedef struct {
  int64_t contexts, allocated_bytes, launches, rnn_launches;
  int64_t bytes_from_host, bytes_to_host, copies_to_host, bytes_from_gpus;
  int64_t nccl_calls, nccl_bytes;
} Counts;
extern Counts counts[GPUS];
#define COUNT(field, amount) __sync_fetch_and_add(&counts[current_gpu()].field, (amount))

extern int numbers[GPUS];  // The number in the machine of each of CUDA's ordinals.
extern __thread int current_ordinal;
int visible_gpus(void);  // How many, as CUDA_VISIBLE_DEVICES said at the first call.
int current_gpu(void);   // This thread's, by its number in the machine.
size_t memory_bytes(void);  // 4 GiB, or as STAND_IN_MEMORY_MIB says.
size_t bytes_of_other_processes(int gpu);
void *new_handle(void);

// These use assembler names, so that they need not repeat the parameters that the headers declare.
#define MAKES_A_HANDLE(name)                       \
  int stand_in_##name(void **made) __asm__(#name); \
  int stand_in_##name(void **made) { return *made = new_handle(), 0; }
#define LAUNCHES(name)                      \
  int stand_in_##name(void) __asm__(#name); \
  int stand_in_##name(void) { return COUNT(launches, 1), 0; }
#define DESCRIBES_AN_ERROR(name)                    \
  const char *stand_in_##name(void) __asm__(#name); \
  const char *stand_in_##name(void) { return "an error of the stand-in"; }

// The machine's GPUs: which are visible, and how full other processes have made them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

enum { HANDLE_BYTES = 256, USUAL_MIB = 4096 };

Counts counts[GPUS];
int numbers[GPUS];
__thread int current_ordinal;

// An entry of CUDA_VISIBLE_DEVICES is a number, or the start of a UUID. Gives -1 for anything else.
static int gpu_named(const char *entry) {
  for (int gpu = 0; gpu < GPUS; gpu++) {
    char number[16], uuid[64];
    sprintf(number, "%d", gpu);
    sprintf(uuid, UUID_FORMAT, gpu);
    if (!strcmp(entry, number) || !strncmp(entry, uuid, strlen(entry))) return gpu;
  }
  return -1;
}

size_t memory_bytes(void) {
  const char *setting = getenv("STAND_IN_MEMORY_MIB");
  return (setting ? atoi(setting) : USUAL_MIB) * MIB;
}

int visible_gpus(void) {
  static int count = -1;
  if (count < 0) {
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    char *rest = strdup(setting ? setting : "0,1,2,3"), *entry;
    int found = 0;
    while (found < GPUS && (entry = strsep(&rest, ",")) && *entry && gpu_named(entry) >= 0)
      numbers[found++] = gpu_named(entry);
    count = found;
  }
  return count;
}

int current_gpu(void) { return numbers[current_ordinal]; }

size_t bytes_of_other_processes(int gpu) {
  size_t used[GPUS] = {0};
  const char *setting = getenv("STAND_IN_USED_MIB");
  if (setting) sscanf(setting, "%zu,%zu,%zu,%zu", used, used + 1, used + 2, used + 3);
  return used[gpu] * MIB;
}

void *new_handle(void) { return calloc(1, HANDLE_BYTES); }

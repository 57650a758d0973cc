// libnvidia-ml. It lists all the GPUs, whatever CUDA_VISIBLE_DEVICES says.
#include <nvml.h>
#include <stdio.h>

#include "stand_in.h"

static char devices[GPUS];  // A handle is the address of an entry.
static int number_of(nvmlDevice_t device) { return (char *)device - devices; }

DESCRIBES_AN_ERROR(nvmlErrorString)

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetCount(unsigned *count) { return *count = GPUS, NVML_SUCCESS; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
  return snprintf(version, size, "575.57.08"), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned number, nvmlDevice_t *device) {
  if (number >= GPUS) return NVML_ERROR_INVALID_ARGUMENT;
  return *device = (nvmlDevice_t)&devices[number], NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *bus, nvmlDevice_t *device) {
  unsigned slot = 0;
  sscanf(bus, BUS_FORMAT, &slot);
  return nvmlDeviceGetHandleByIndex(slot - 1, device);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *number) {
  return *number = number_of(device), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
  return snprintf(uuid, size, UUID_FORMAT, number_of(device)), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
  size_t used = bytes_of_other_processes(number_of(device));
  *memory = (nvmlMemory_t){.total = MEMORY_BYTES, .used = used, .free = MEMORY_BYTES - used};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
  for (int i = 0; i < count; i++)  // Such as the number of NVLinks.
    values[i] = (nvmlFieldValue_t){values[i].fieldId, .valueType = NVML_VALUE_TYPE_UNSIGNED_INT};
  return NVML_SUCCESS;
}

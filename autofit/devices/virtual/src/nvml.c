/* libnvidia-ml. A handle is the card's number plus one. The layouts are those of NVIDIA's nvml.h. */
#include "card.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };

typedef struct {
  uint64_t total, free, used;
} Memory;

typedef struct {
  unsigned version;
  uint64_t total, reserved, free, used;
} Memory2;

typedef struct {
  unsigned pid;
  uint64_t bytes;
} Process;

typedef struct {
  Process process;
  unsigned gpu_instance, compute_instance;
} Process2;

static int card_of(intptr_t handle) { return (int)handle - 1; }

static int find(int card, intptr_t *handle) {
  *handle = card + 1;
  return card >= 0 && card < (int)setting("COUNT") ? SUCCESS : NOT_FOUND;
}

static int write_text(char *text, unsigned room, const char *value) {
  snprintf(text, room, "%s", value);
  return SUCCESS;
}

int nvmlInit_v2(void) { return setting("COUNT") ? SUCCESS : DRIVER_NOT_LOADED; }
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(void) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "an error of the virtual GPU"; }

/* The first driver for CUDA 13.0. It runs CUDA 12 builds too. */
int nvmlSystemGetDriverVersion(char *text, unsigned room) { return write_text(text, room, "580.65.06"); }

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return ANSWER(version, 13000); }

int nvmlSystemGetCudaDriverVersion(int *version) { return nvmlSystemGetCudaDriverVersion_v2(version); }

int nvmlDeviceGetCount_v2(unsigned *count) { return ANSWER(count, (unsigned)setting("COUNT")); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) { return find((int)index, handle); }
int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *handle) { return find(card_of_uuid(uuid), handle); }

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, intptr_t *handle) {
  unsigned bus;
  return find(sscanf(id, "%*x:%x", &bus) == 1 ? (int)bus : -1, handle);
}

int nvmlDeviceGetName(intptr_t handle, char *text, unsigned room) {
  return write_text(text, room, setting_text("NAME"));
}

int nvmlDeviceGetUUID(intptr_t handle, char *text, unsigned room) {
  write_uuid(card_of(handle), text, room);
  return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) {
  *major = (int)setting("CAPABILITY") / 10;
  *minor = (int)setting("CAPABILITY") % 10;
  return SUCCESS;
}

int nvmlDeviceGetMigMode(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
/* torch fills in "no fabric" before it asks. */
int nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; }

int nvmlDeviceGetMemoryInfo(intptr_t handle, Memory *memory) {
  uint64_t total = setting("BYTES"), used = used_bytes(card_of(handle));
  *memory = (Memory){total, total - used, used};
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(intptr_t handle, Memory2 *memory) {
  Memory plain;
  nvmlDeviceGetMemoryInfo(handle, &plain);
  *memory = (Memory2){memory->version, plain.total, 0, plain.free, plain.used};
  return SUCCESS;
}

/* With HIDES_PIDS no process is listed, as in a container that has process ids of its own. */
static int list_processes(intptr_t handle, unsigned *count, char *entries, size_t entry_bytes) {
  Holding holdings[MOST_HOLDERS];
  unsigned room = *count;
  *count = setting("HIDES_PIDS") ? 0 : (unsigned)list_holdings(card_of(handle), holdings);
  if (*count > room) return INSUFFICIENT_SIZE;
  for (unsigned index = 0; index < *count; index++)
    *(Process *)(entries + index * entry_bytes) = (Process){(unsigned)holdings[index].pid, holdings[index].bytes};
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(intptr_t handle, unsigned *count, char *entries) {
  return list_processes(handle, count, entries, sizeof(Process));
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, char *entries) {
  return list_processes(handle, count, entries, sizeof(Process2));
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(intptr_t handle, unsigned *count) { return ANSWER(count, 0); }

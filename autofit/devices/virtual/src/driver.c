/* libcuda: contexts, what Triton asks, and the virtual memory calls behind expandable segments. */
#include "runtime.h"

#include <stdlib.h>
#include <sys/mman.h>

/* From NVIDIA's cuda.h. */
enum { FUNCTION_MOST_THREADS = 0, FUNCTION_REGISTERS = 4, POINTER_ON_DEVICE = 3 };
#define GRANULARITY (2 << 20)

typedef struct {
  size_t bytes;
  int card;
} Pages;

/* A handle stands for a number, and is never NULL. */
static int handle(intptr_t *place, int number) { return ANSWER(place, number + 1); }

int cuInit(unsigned flags) { return start_cuda(); }
int cuDriverGetVersion(int *version) { return ANSWER(version, CUDA_VERSION); }
int cuDeviceGet(int *device, int index) { return ANSWER(device, index); }
int cuDeviceGetCount(int *count) { return ANSWER(count, visible_count()); }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }

int cuGetErrorString(int error, const char **text) { return ANSWER(text, cudaGetErrorString(error)); }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0;
  return ANSWER(is_active, has_context(card_of_device(device)));
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) {
  return open_context(card_of_device(device)) ? handle(context, device) : OUT_OF_MEMORY;
}

int cuCtxGetCurrent(intptr_t *context) { return handle(context, current_device); }
int cuCtxGetDevice(int *device) { return ANSWER(device, current_device); }
int cuModuleLoad(intptr_t *module) { return handle(module, 0); }
int cuModuleLoadData(intptr_t *module) { return handle(module, 0); }
int cuModuleGetFunction(intptr_t *function) { return handle(function, 0); }

int cuFuncGetAttribute(int *value, int attribute) {
  return ANSWER(value, attribute == FUNCTION_MOST_THREADS ? 1024 : attribute == FUNCTION_REGISTERS ? 32 : 0);
}

int cuPointerGetAttribute(void **value, int attribute, void *pointer) {
  if (attribute == POINTER_ON_DEVICE) *value = pointer;
  return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *bytes) { return ANSWER(bytes, GRANULARITY); }

int cuMemAddressReserve(void **address, size_t bytes) {
  *address = map_range(bytes, ADDRESSES, card_of_device(current_device));
  return *address ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemAddressFree(void *address, size_t bytes) {
  unmap_range(address);
  return SUCCESS;
}

int cuMemCreate(Pages **pages, size_t bytes) {
  int card = card_of_device(current_device);
  if (!take_for_allocator(card, bytes)) return OUT_OF_MEMORY;
  *pages = malloc(sizeof **pages);
  if (!*pages) abort();
  **pages = (Pages){bytes, card};
  return SUCCESS;
}

int cuMemRelease(Pages *pages) {
  give_bytes(pages->card, pages->bytes);
  free(pages);
  return SUCCESS;
}

int cuMemUnmap(void *address, size_t bytes) {
  madvise(address, bytes, MADV_DONTNEED);
  return SUCCESS;
}

/* libcudart: errors, devices, memory, streams and events. Kernel launches are left to the generated stubs. */
#include "runtime.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static __thread int last_error;

int fail(int error) { return last_error = error; }

/* As on a real driver, CUDA that a parent started is unusable after a fork. */
int start_cuda(void) {
  static int started_in;
  if (!started_in) started_in = getpid();
  if (started_in != getpid()) return fail(NOT_INITIALIZED);
  return visible_count() ? SUCCESS : fail(NO_DEVICE);
}

int enter_context(void) {
  int error = start_cuda();
  if (error) return error;
  return open_context(card_of_device(current_device)) ? SUCCESS : fail(OUT_OF_MEMORY);
}

int cudaGetLastError(void) {
  int error = last_error;
  last_error = SUCCESS;
  return error;
}

int cudaPeekAtLastError(void) { return last_error; }

const char *cudaGetErrorString(int error) {
  switch (error) {
    case SUCCESS: return "no error";
    case OUT_OF_MEMORY: return "out of memory";
    case NOT_INITIALIZED: return "initialization error";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case INVALID_DEVICE: return "invalid device ordinal";
    default: return "an error of the virtual GPU";
  }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaRuntimeGetVersion(int *version) { return ANSWER(version, CUDA_VERSION); }

int cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *not_found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (not_found) *not_found = !*function;
  return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *not_found) {
  return cudaGetDriverEntryPoint(name, function, flags, not_found);
}

/* Devices. */

int cudaGetDeviceCount(int *count) {
  int error = start_cuda();
  *count = error ? 0 : visible_count();
  return error;
}

int cudaGetDevice(int *device) {
  static __thread bool has_started; /* torch asks before every operator. */
  *device = current_device;
  int error = has_started ? SUCCESS : start_cuda();
  has_started = !error;
  return error;
}

int cudaSetDevice(int device) {
  int error = start_cuda();
  if (error) return error;
  if (device < 0 || device >= visible_count()) return fail(INVALID_DEVICE);
  current_device = device;
  return enter_context();
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return ANSWER(can, 0); }

/* Memory. */

static int allocate(void **pointer, size_t bytes, Kind kind) {
  int error = enter_context();
  if (error) return error;
  *pointer = bytes ? map_range(bytes, kind, card_of_device(current_device)) : NULL;
  return bytes && !*pointer ? fail(OUT_OF_MEMORY) : SUCCESS;
}

int cudaMalloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, DEVICE); }
int cudaMallocAsync(void **pointer, size_t bytes, void *stream) { return allocate(pointer, bytes, DEVICE); }
int cudaMallocManaged(void **pointer, size_t bytes, unsigned flags) { return allocate(pointer, bytes, MANAGED); }
int cudaMallocHost(void **pointer, size_t bytes) { return allocate(pointer, bytes, PINNED); }
int cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) { return allocate(pointer, bytes, PINNED); }

/* Freeing NULL is the usual way to make a context. */
int cudaFree(void *pointer) { return pointer && unmap_range(pointer) ? SUCCESS : enter_context(); }
int cudaFreeAsync(void *pointer, void *stream) { return cudaFree(pointer); }
int cudaFreeHost(void *pointer) { return cudaFree(pointer); }

int cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
  register_range(pointer, bytes);
  return SUCCESS;
}

int cudaHostUnregister(void *pointer) {
  unregister_range(pointer);
  return SUCCESS;
}

int cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) { return ANSWER(on_device, on_host); }

/* The start of cudaPointerAttributes. */
typedef struct {
  int type, device;
  const void *on_device, *on_host;
} PointerAttributes;

int cudaPointerGetAttributes(PointerAttributes *attributes, const void *pointer) {
  Kind kind = find_range(pointer).kind;
  kind = kind == REGISTERED ? PINNED : kind == ADDRESSES ? DEVICE : kind == PAGEABLE ? UNKNOWN : kind;
  *attributes = (PointerAttributes){kind, current_device, pointer, pointer};
  return SUCCESS;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  int error = enter_context();
  *total_bytes = setting("BYTES");
  size_t used = used_bytes(card_of_device(current_device));
  *free_bytes = used < *total_bytes ? *total_bytes - used : 0;
  return error;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, int direction) {
  if (bytes <= DATA_LIMIT) memmove(to, from, bytes);
  return SUCCESS;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction, void *stream) {
  return cudaMemcpy(to, from, bytes, direction);
}

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes, void *stream) {
  return cudaMemcpy(to, from, bytes, 0);
}

int cudaMemset(void *pointer, int value, size_t bytes) {
  if (bytes <= DATA_LIMIT) memset(pointer, value, bytes);
  return SUCCESS;
}

int cudaMemsetAsync(void *pointer, int value, size_t bytes, void *stream) {
  return cudaMemset(pointer, value, bytes);
}

/* A stream holds its priority. Work on it has finished as soon as it is queued. */

/* The default streams are the addresses 0, 1 and 2. */
#define LAST_DEFAULT_STREAM 2

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return SUCCESS;
}

int cudaStreamCreateWithPriority(int **stream, unsigned flags, int priority) {
  *stream = malloc(sizeof **stream);
  if (!*stream) return fail(OUT_OF_MEMORY);
  **stream = priority;
  return enter_context();
}

int cudaStreamCreateWithFlags(int **stream, unsigned flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }
int cudaStreamCreate(int **stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }

int cudaStreamGetPriority(int *stream, int *priority) {
  return ANSWER(priority, (uintptr_t)stream > LAST_DEFAULT_STREAM ? *stream : 0);
}

/* A CUDA graph is empty. One is captured at a time, and any stream but a default one is taken to have joined it. */

static unsigned long long captures;
static bool is_capturing;

int cudaStreamBeginCapture(void *stream, int mode) {
  captures++;
  is_capturing = true;
  return SUCCESS;
}

int cudaStreamEndCapture(void *stream, void **graph) {
  is_capturing = false;
  return ANSWER(graph, &captures);
}

int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { return ANSWER(count, nodes ? 0 : 1); }
int cudaGraphInstantiateWithFlags(void **made, void *graph, unsigned long long flags) { return ANSWER(made, graph); }
int cudaGraphInstantiate(void **made, void *graph, unsigned long long flags) { return ANSWER(made, graph); }

int cudaStreamIsCapturing(void *stream, int *status) {
  return ANSWER(status, is_capturing && (uintptr_t)stream > LAST_DEFAULT_STREAM);
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
  if (id) *id = is_capturing ? captures : 0;
  return cudaStreamIsCapturing(stream, status);
}

/* CUDA 12's name for it. */
int cudaStreamGetCaptureInfo_v2(void *stream, int *status, unsigned long long *id) {
  return cudaStreamGetCaptureInfo(stream, status, id);
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
  function(data);
  return SUCCESS;
}

/* An event holds the time at which it was recorded, in milliseconds. */

int cudaEventCreate(double **event) {
  *event = calloc(1, sizeof **event);
  return *event ? SUCCESS : fail(OUT_OF_MEMORY);
}

int cudaEventCreateWithFlags(double **event, unsigned flags) { return cudaEventCreate(event); }

int cudaEventDestroy(double *event) {
  free(event);
  return SUCCESS;
}

int cudaEventRecord(double *event, void *stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return SUCCESS;
}

int cudaEventRecordWithFlags(double *event, void *stream, unsigned flags) { return cudaEventRecord(event, stream); }

int cudaEventElapsedTime(float *milliseconds, double *start, double *end) {
  return ANSWER(milliseconds, (float)(*end - *start));
}

/* Kernels are registered, and never run. */

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}

int __cudaGetKernel(const void **kernel, const void *function) { return ANSWER(kernel, function); }

int cudaGetSymbolAddress(void **address, const void *symbol) {
  static char room[4096];
  *address = room;
  return SUCCESS;
}

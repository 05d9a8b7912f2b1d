/* What the runtime's files share. The values are those of NVIDIA's driver_types.h. */
#ifndef RUNTIME_H
#define RUNTIME_H
#include "memory.h"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };

/* Each returns SUCCESS or an error, which cudaGetLastError then reports. */
int fail(int error);
int start_cuda(void);
int enter_context(void);

int cudaDeviceGetAttribute(int *value, int attribute, int device);
int cudaPeekAtLastError(void);
const char *cudaGetErrorString(int error);
#endif

/* libcudart: what a card and its kernels say about themselves. The limits are those of NVIDIA's CUDA
 * Programming Guide, "Technical Specifications per Compute Capability". */
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB 1024
#define WARP_SIZE 32
#define BLOCK_THREADS 1024
#define REGISTERS 65536

static int capability(void) { return (int)setting("CAPABILITY"); }

static int threads_per_multiprocessor(void) {
  int major = capability() / 10;
  if (capability() == 75) return 1024;
  return major >= 11 || (major == 8 && capability() != 80) ? 1536 : 2048;
}

static int most_shared_bytes(void) {
  int major = capability() / 10;
  if (major < 7) return 48 * KIB;
  if (major == 7) return (capability() == 75 ? 64 : 96) * KIB;
  if (capability() == 80 || capability() == 87) return 163 * KIB;
  return (major == 8 || major == 12 ? 99 : 227) * KIB;
}

/* One fact about the card: its cudaDeviceAttr, and its place and size in cudaDeviceProp. */
typedef struct {
  int attribute, offset_in_12, offset_in_13, bytes;
  size_t value;
} Property;

#define PROPERTY_COUNT 26
#define NO_ATTRIBUTE (-1)

static void list_properties(int device, Property *list) {
  const Property properties[PROPERTY_COUNT] = {
      {NO_ATTRIBUTE, 288, 288, 8, setting("BYTES")},                   /* totalGlobalMem */
      {8, 296, 296, 8, 48 * KIB},                                      /* sharedMemPerBlock */
      {12, 304, 304, 4, REGISTERS},                                    /* regsPerBlock */
      {10, 308, 308, 4, WARP_SIZE},                                    /* warpSize */
      {1, 320, 320, 4, BLOCK_THREADS},                                 /* maxThreadsPerBlock */
      {2, 324, 324, 4, BLOCK_THREADS},                                 /* maxThreadsDim[0] */
      {3, 328, 328, 4, BLOCK_THREADS},                                 /* maxThreadsDim[1] */
      {4, 332, 332, 4, 64},                                            /* maxThreadsDim[2] */
      {5, 336, 336, 4, 2147483647},                                    /* maxGridSize[0] */
      {6, 340, 340, 4, 65535},                                         /* maxGridSize[1] */
      {7, 344, 344, 4, 65535},                                         /* maxGridSize[2] */
      {75, 360, 360, 4, capability() / 10},                            /* major */
      {76, 364, 364, 4, capability() % 10},                            /* minor */
      {16, 388, 384, 4, setting("MULTIPROCESSORS")},                   /* multiProcessorCount */
      {33, 584, 568, 4, card_of_device(device)},                       /* pciBusID */
      {41, 604, 588, 4, 1},                                            /* unifiedAddressing */
      {37, 612, 592, 4, 384},                                          /* memoryBusWidth */
      {38, 616, 596, 4, 4 * KIB * KIB},                                /* l2CacheSize */
      {39, 624, 604, 4, threads_per_multiprocessor()},                 /* maxThreadsPerMultiProcessor */
      {81, 640, 624, 8, most_shared_bytes() + KIB},                    /* sharedMemPerMultiprocessor */
      {82, 648, 632, 4, REGISTERS},                                    /* regsPerMultiprocessor */
      {83, 652, 636, 4, 1},                                            /* managedMemory */
      {89, 676, 656, 4, 1},                                            /* concurrentManagedAccess */
      {91, 684, 664, 4, 1},                                            /* canUseHostPointerForRegisteredMem */
      {97, 696, 672, 8, most_shared_bytes()},                          /* sharedMemPerBlockOptin */
      {106, 712, 688, 4, 16},                                          /* maxBlocksPerMultiProcessor */
  };
  memcpy(list, properties, sizeof properties);
}

/* cudaDeviceProp starts with the name and the UUID. Its end is left out, since its size differs by release. */
#define NAME_BYTES 256
#define DESCRIBED_BYTES 728

static int describe(char *description, int device, bool is_cuda_12) {
  int error = start_cuda();
  if (error) return error;
  Property properties[PROPERTY_COUNT];
  list_properties(device, properties);
  memset(description, 0, DESCRIBED_BYTES);
  snprintf(description, NAME_BYTES, "%s", setting_text("NAME"));
  description[NAME_BYTES] = (char)card_of_device(device);
  for (const Property *property = properties; property < properties + PROPERTY_COUNT; property++) {
    char *field = description + (is_cuda_12 ? property->offset_in_12 : property->offset_in_13);
    memcpy(field, &property->value, property->bytes); /* CUDA runs on little-endian hosts only. */
  }
  return SUCCESS;
}

int cudaGetDeviceProperties(char *description, int device) { return describe(description, device, false); }
int cudaGetDeviceProperties_v2(char *description, int device) { return describe(description, device, true); }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  Property properties[PROPERTY_COUNT];
  list_properties(device, properties);
  *value = 0;
  for (const Property *property = properties; property < properties + PROPERTY_COUNT; property++)
    if (property->attribute == attribute) *value = (int)property->value;
  return start_cuda();
}

int cudaDeviceGetPCIBusId(char *text, int room, int device) {
  snprintf(text, room, "0000:%02x:00.0", card_of_device(device));
  return SUCCESS;
}

/* The start of cudaFuncAttributes. */
typedef struct {
  size_t shared_bytes, constant_bytes, local_bytes;
  int most_threads, registers, ptx_version, binary_version, cache_mode, most_dynamic_shared_bytes;
} FunctionAttributes;

/* CUB fails unless a kernel is of an architecture in torch's list, $AUTOFIT_VIRTUAL_ARCHITECTURES. A card takes
 * the newest that is not above its own. One that is too old for this torch takes the first. */
static int architecture(void) {
  char *rest;
  int chosen = (int)strtol(setting_text("ARCHITECTURES"), &rest, 10);
  for (int next; (next = (int)strtol(rest, &rest, 10));)
    if (next <= capability()) chosen = next;
  return chosen ? chosen : capability();
}

int cudaFuncGetAttributes(FunctionAttributes *attributes, const void *function) {
  int built_for = architecture();
  *attributes = (FunctionAttributes){.most_threads = BLOCK_THREADS,
                                     .registers = 32,
                                     .ptx_version = built_for,
                                     .binary_version = built_for,
                                     .most_dynamic_shared_bytes = most_shared_bytes()};
  return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return ANSWER(blocks, 2); }

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return ANSWER(blocks, 2); }

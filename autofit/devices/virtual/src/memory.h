/* Address ranges that stand for memory. None takes RAM until something writes to it. */
#ifndef MEMORY_H
#define MEMORY_H
#include "card.h"

/* The first four have the values of cudaMemoryType. */
typedef enum { UNKNOWN, PINNED, DEVICE, MANAGED, PAGEABLE, REGISTERED, ADDRESSES } Kind;

typedef struct {
  char *start;
  size_t bytes;
  Kind kind;
  int card;
} Range;

/* Returns NULL where the card or the address space is full. */
void *map_range(size_t bytes, Kind kind, int card);
/* Returns false where `start` is no range of ours. */
bool unmap_range(void *start);
/* Its kind is UNKNOWN where no range holds the pointer. */
Range find_range(const void *pointer);
/* Marks memory from elsewhere as pinned, or takes that mark off. */
void register_range(void *start, size_t bytes);
void unregister_range(void *start);

/* The device of this thread, as cudaSetDevice chose it. */
extern __thread int current_device;
#endif

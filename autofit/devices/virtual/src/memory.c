#include "memory.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

/* c10's alignment for CPU tensors. */
#define ALIGNMENT 64
#define SMALLEST_PAGE 4096

__thread int current_device;

static void *mapped, *registered;
static size_t host_bytes, most_host_bytes;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* A DataLoader forks while other threads allocate. */
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

/* Ranges that overlap are equal, so a search for one byte finds the range around it. */
static int compare(const void *first, const void *second) {
  const Range *a = first, *b = second;
  return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static bool is_in_ram(Kind kind) { return kind == PINNED || kind == MANAGED || kind == PAGEABLE; }

static void insert(void **tree, Range range) {
  Range *stored = malloc(sizeof *stored);
  if (!stored) abort();
  *stored = range;
  lock();
  tsearch(stored, tree, compare);
  if (is_in_ram(range.kind)) host_bytes += range.bytes;
  if (host_bytes > most_host_bytes) most_host_bytes = host_bytes;
  unlock();
}

static Range look_up(void **tree, const void *pointer, bool removes) {
  Range key = {.start = (char *)pointer, .bytes = 1}, found = {0};
  lock();
  Range **node = tfind(&key, tree, compare);
  if (node) {
    Range *stored = *node;
    found = *stored;
    if (removes) {
      tdelete(stored, tree, compare);
      free(stored);
      if (is_in_ram(found.kind)) host_bytes -= found.bytes;
    }
  }
  unlock();
  return found;
}

void *map_range(size_t bytes, Kind kind, int card) {
  if (kind == DEVICE && !take_for_allocator(card, bytes)) return NULL;
  char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    if (kind == DEVICE) give_bytes(card, bytes);
    return NULL;
  }
  madvise(start, bytes, MADV_NOHUGEPAGE);
  insert(&mapped, (Range){start, bytes, kind, card});
  return start;
}

bool unmap_range(void *start) {
  Range range = look_up(&mapped, start, true);
  if (range.kind == UNKNOWN) return false;
  if (range.kind == DEVICE) give_bytes(range.card, range.bytes);
  munmap(range.start, range.bytes);
  return true;
}

Range find_range(const void *pointer) {
  Range range = look_up(&registered, pointer, false);
  return range.kind == UNKNOWN ? look_up(&mapped, pointer, false) : range;
}

void register_range(void *start, size_t bytes) { insert(&registered, (Range){start, bytes, REGISTERED, 0}); }

void unregister_range(void *start) { look_up(&registered, start, true); }

/* The most bytes of large host tensors and pinned buffers since the last call. */
size_t virtual_host_peak(void) {
  lock();
  size_t peak = most_host_bytes;
  most_host_bytes = host_bytes;
  unlock();
  return peak;
}

size_t virtual_host_bytes(void) { return host_bytes; }

/* These take the place of c10::alloc_cpu and c10::free_cpu, so that an offloaded optimizer may be larger
 * than this machine's RAM. */
void *alloc_cpu(size_t bytes) __asm__("_ZN3c109alloc_cpuEm");
void free_cpu(void *pointer) __asm__("_ZN3c108free_cpuEPv");

void *alloc_cpu(size_t bytes) {
  void *pointer = NULL;
  if (bytes > DATA_LIMIT)
    pointer = map_range(bytes, PAGEABLE, 0);
  else if (bytes && posix_memalign(&pointer, ALIGNMENT, bytes))
    pointer = NULL;
  if (bytes && !pointer) abort();
  return pointer;
}

void free_cpu(void *pointer) {
  if ((uintptr_t)pointer % SMALLEST_PAGE || !unmap_range(pointer)) free(pointer);
}

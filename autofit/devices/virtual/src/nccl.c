/* NCCL. Small collectives move real data between the ranks that run, through a shared file.
 *
 * $AUTOFIT_VIRTUAL_RANKS lists the ranks that run, where not all of $AUTOFIT_VIRTUAL_WORLD_SIZE do. A rank
 * that does not run is taken to send what the first one does. In a smaller group of such a run, each process
 * stands for the whole group. */
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MOST_RUNNING MOST_CARDS
#define WAIT_MICROSECONDS 100

/* From NVIDIA's nccl.h. */
enum { UNHANDLED_CUDA_ERROR = 1, INVALID_USAGE = 5 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, MEAN };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, TYPE_COUNT };
static const size_t TYPE_BYTES[TYPE_COUNT] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct {
  char text[128];
} UniqueId;

/* Where the running ranks meet. Each has a slot for what it sends, and one for a message to a peer. */
typedef struct {
  volatile unsigned arrived, round;
  char slots[MOST_RUNNING][DATA_LIMIT];
  struct {
    volatile size_t bytes;
    volatile int receiver;
    char data[DATA_LIMIT];
  } messages[MOST_RUNNING];
} Exchange;

typedef struct {
  Exchange *exchange;
  int rank, size, card;
  size_t buffer_bytes;
  int running[MOST_RUNNING], running_count;
} Communicator;

/* The types past the table are the 8-bit floats. */
static size_t bytes_of(size_t count, int type) { return count * (type < TYPE_COUNT ? TYPE_BYTES[type] : 1); }

static int slot_of(const Communicator *group, int rank) {
  for (int slot = 0; slot < group->running_count; slot++)
    if (group->running[slot] == rank) return slot;
  return 0;
}

static bool runs(const Communicator *group, int rank) { return group->running[slot_of(group, rank)] == rank; }

static const char *sent_by(const Communicator *group, int rank) {
  return group->exchange->slots[slot_of(group, rank)];
}

static void barrier(Communicator *group) {
  Exchange *exchange = group->exchange;
  unsigned round = exchange->round;
  if (__sync_add_and_fetch(&exchange->arrived, 1) == (unsigned)group->running_count) {
    exchange->arrived = 0;
    __sync_fetch_and_add(&exchange->round, 1);
  }
  while (exchange->round == round) usleep(WAIT_MICROSECONDS);
  __sync_synchronize();
}

/* Every rank calls this, then reads what the others sent, and then calls barrier. */
static void post(Communicator *group, const void *data, size_t bytes) {
  if (data) memcpy(group->exchange->slots[slot_of(group, group->rank)], data, bytes);
  barrier(group);
}

/* Communicators. */

int ncclGetVersion(int *version) { return ANSWER(version, 23007); }

const char *ncclGetErrorString(int error) {
  return error == UNHANDLED_CUDA_ERROR ? "unhandled cuda error" : "the virtual GPU does not have this call";
}

const char *ncclGetLastError(void) { return cudaGetErrorString(cudaPeekAtLastError()); }

int ncclCommGetAsyncError(Communicator *group, int *error) { return ANSWER(error, SUCCESS); }

int ncclCommCount(Communicator *group, int *size) { return ANSWER(size, group->size); }

int ncclCommUserRank(Communicator *group, int *rank) { return ANSWER(rank, group->rank); }

int ncclGetUniqueId(UniqueId *id) {
  static int serial;
  memset(id, 0, sizeof *id);
  snprintf(id->text, sizeof id->text, "nccl-%d-%ld-%d", getpid(), (long)time(NULL), serial++);
  return SUCCESS;
}

static void list_running(Communicator *group) {
  const char *entry = setting_text("RANKS");
  if (!*entry) {
    for (int rank = 0; rank < group->size && rank < MOST_RUNNING; rank++) group->running[group->running_count++] = rank;
  } else if (group->size < (int)setting("WORLD_SIZE")) {
    group->running[group->running_count++] = group->rank;
  } else {
    for (char *end; *entry && group->running_count < MOST_RUNNING; entry = end + (*end != '\0'))
      group->running[group->running_count++] = (int)strtol(entry, &end, 10);
  }
}

/* $AUTOFIT_VIRTUAL_NCCL_BYTES is the allowance for all of a process's communicators, so the first takes it. */
static int open_count;

int ncclCommInitRank(Communicator **result, int size, UniqueId id, int rank) {
  Communicator *group = calloc(1, sizeof *group);
  if (!group) abort();
  group->rank = rank;
  group->size = size;
  group->card = card_of_device(current_device);
  group->buffer_bytes = open_count ? 0 : setting("NCCL_BYTES");
  if (!take_bytes(group->card, group->buffer_bytes)) {
    free(group);
    fail(OUT_OF_MEMORY);
    return UNHANDLED_CUDA_ERROR;
  }
  open_count++;
  list_running(group);
  if (group->running_count == 1) ncclGetUniqueId(&id);
  group->exchange = map_shared(id.text, sizeof(Exchange));
  *result = group;
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **result, int size, UniqueId id, int rank, void *config) {
  return ncclCommInitRank(result, size, id, rank);
}

int ncclCommInitRankScalable(Communicator **result, int size, int rank, int id_count, UniqueId *ids) {
  return ncclCommInitRank(result, size, ids[0], rank);
}

typedef struct {
  int colour, key;
  UniqueId id;
} SplitRequest;

int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **result, void *config) {
  SplitRequest own = {.colour = colour, .key = key};
  ncclGetUniqueId(&own.id);
  post(parent, &own, sizeof own);
  int size = 0, rank = 0;
  for (int other = 0; other < parent->size; other++) {
    const SplitRequest *request = (const SplitRequest *)sent_by(parent, other);
    if (request->colour != colour) continue;
    if (!size++) own.id = request->id;
    rank += request->key < key || (request->key == key && other < parent->rank);
  }
  barrier(parent);
  *result = NULL;
  if (colour < 0) return SUCCESS;
  /* torch's key is the rank in the new group, which tells more than the ranks that do not run. */
  return ncclCommInitRank(result, size, own.id, parent->running_count < parent->size ? key : rank);
}

int ncclCommDestroy(Communicator *group) {
  give_bytes(group->card, group->buffer_bytes);
  open_count--;
  return SUCCESS;
}

int ncclCommAbort(Communicator *group) { return ncclCommDestroy(group); }

/* Collectives that copy. */

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Communicator *group) {
  size_t bytes = bytes_of(count, type);
  if (bytes > DATA_LIMIT) return SUCCESS;
  post(group, from, bytes);
  memcpy(to, sent_by(group, root), bytes);
  barrier(group);
  return SUCCESS;
}

int ncclBcast(void *data, size_t count, int type, int root, Communicator *group) {
  return ncclBroadcast(data, data, count, type, root, group);
}

/* Each rank sends `sent` bytes. A receiver gets `bytes` of every rank's, from `offset` on. */
static int collect(Communicator *group, const void *from, size_t sent, char *to, size_t offset, size_t bytes) {
  if (bytes * group->size > DATA_LIMIT) return SUCCESS;
  post(group, from, sent);
  for (int rank = 0; to && rank < group->size; rank++) memcpy(to + rank * bytes, sent_by(group, rank) + offset, bytes);
  barrier(group);
  return SUCCESS;
}

int ncclAllGather(const void *from, char *to, size_t count, int type, Communicator *group) {
  size_t bytes = bytes_of(count, type);
  return collect(group, from, bytes, to, 0, bytes);
}

int ncclGather(const void *from, char *to, size_t count, int type, int root, Communicator *group) {
  return ncclAllGather(from, root == group->rank ? to : NULL, count, type, group);
}

int ncclAlltoAll(const void *from, char *to, size_t count, int type, Communicator *group) {
  size_t bytes = bytes_of(count, type);
  return collect(group, from, bytes * group->size, to, bytes * group->rank, bytes);
}

/* Collectives that reduce. The 16-bit floats hold weights and gradients, and those get the first rank's. */

#define DEFINE_REDUCTION(name, Type)                                                                 \
  static void name(const Communicator *group, size_t first, size_t count, int operation, Type *to) { \
    for (size_t index = 0; index < count; index++) {                                                 \
      Type total = ((const Type *)sent_by(group, 0))[first + index];                                 \
      for (int rank = 1; rank < group->size; rank++) {                                               \
        Type value = ((const Type *)sent_by(group, rank))[first + index];                            \
        if (operation == MAXIMUM) total = value > total ? value : total;                             \
        else if (operation == MINIMUM) total = value < total ? value : total;                        \
        else total = operation == PRODUCT ? total * value : total + value;                           \
      }                                                                                              \
      to[index] = operation == MEAN ? total / group->size : total;                                   \
    }                                                                                                \
  }

DEFINE_REDUCTION(reduce_int8, int8_t)
DEFINE_REDUCTION(reduce_uint8, uint8_t)
DEFINE_REDUCTION(reduce_int32, int32_t)
DEFINE_REDUCTION(reduce_int64, int64_t)
DEFINE_REDUCTION(reduce_float32, float)
DEFINE_REDUCTION(reduce_float64, double)

/* Each rank sends `sent` elements. A receiver gets `count` of the result, from `first` on. */
static int reduce(Communicator *group, const void *from, size_t sent, void *to, size_t first, size_t count,
                  int type, int operation) {
  if (bytes_of(sent, type) > DATA_LIMIT) return SUCCESS;
  post(group, from, bytes_of(sent, type));
  if (!to) count = 0;
  switch (type) {
    case INT8: reduce_int8(group, first, count, operation, to); break;
    case UINT8: reduce_uint8(group, first, count, operation, to); break;
    case INT32: case UINT32: reduce_int32(group, first, count, operation, to); break;
    case INT64: case UINT64: reduce_int64(group, first, count, operation, to); break;
    case FLOAT32: reduce_float32(group, first, count, operation, to); break;
    case FLOAT64: reduce_float64(group, first, count, operation, to); break;
    default: if (count) memcpy(to, sent_by(group, 0) + bytes_of(first, type), bytes_of(count, type));
  }
  barrier(group);
  return SUCCESS;
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation, Communicator *group) {
  return reduce(group, from, count, to, 0, count, type, operation);
}

int ncclReduce(const void *from, void *to, size_t count, int type, int operation, int root, Communicator *group) {
  return reduce(group, from, count, root == group->rank ? to : NULL, 0, count, type, operation);
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int operation, Communicator *group) {
  return reduce(group, from, count * group->size, to, count * group->rank, count, type, operation);
}

/* Sends and receives. Those between ncclGroupStart and ncclGroupEnd go on together, so none blocks another. */

typedef struct {
  Communicator *group;
  const void *from;
  void *to;
  size_t bytes;
  int peer;
} Transfer;

static __thread Transfer pending[4 * MOST_RUNNING];
static __thread int pending_count, group_depth;

static bool try_transfer(const Transfer *transfer) {
  Communicator *group = transfer->group;
  int sender = transfer->from ? group->rank : transfer->peer;
  __typeof__(group->exchange->messages[0]) *message = &group->exchange->messages[slot_of(group, sender)];
  if (transfer->from ? message->bytes != 0 : !message->bytes || message->receiver != group->rank) return false;
  __sync_synchronize();
  if (transfer->from) {
    memcpy(message->data, transfer->from, transfer->bytes);
    message->receiver = transfer->peer;
  } else {
    memcpy(transfer->to, message->data, transfer->bytes);
  }
  __sync_synchronize();
  message->bytes = transfer->from ? transfer->bytes : 0;
  return true;
}

static int finish_transfers(void) {
  while (!group_depth && pending_count) {
    int left = 0;
    for (int index = 0; index < pending_count; index++)
      if (!try_transfer(&pending[index])) pending[left++] = pending[index];
    if (left == pending_count) usleep(WAIT_MICROSECONDS);
    pending_count = left;
  }
  return SUCCESS;
}

static int queue(Transfer transfer) {
  if (!transfer.bytes || transfer.bytes > DATA_LIMIT || !runs(transfer.group, transfer.peer)) return SUCCESS;
  if (pending_count == sizeof pending / sizeof *pending) return INVALID_USAGE;
  pending[pending_count++] = transfer;
  return finish_transfers();
}

int ncclSend(const void *from, size_t count, int type, int peer, Communicator *group) {
  return queue((Transfer){group, from, NULL, bytes_of(count, type), peer});
}

int ncclRecv(void *to, size_t count, int type, int peer, Communicator *group) {
  return queue((Transfer){group, NULL, to, bytes_of(count, type), peer});
}

int ncclGroupStart(void) {
  group_depth++;
  return SUCCESS;
}

int ncclGroupEnd(void) {
  group_depth--;
  return finish_transfers();
}

/* The virtual cards: their description, and a ledger of who holds how much of each. */
#ifndef CARD_H
#define CARD_H
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOST_CARDS 64
#define MOST_HOLDERS 256
/* Larger copies, fills and collectives move no data, so that a card's memory takes no RAM. */
#define DATA_LIMIT (1 << 20)

/* Most calls write one value and succeed. That is 0 in CUDA, cuBLAS, NCCL and NVML alike. */
#define ANSWER(place, value) (*(place) = (value), 0)

typedef struct {
  int pid;
  size_t bytes;
} Holding;

/* The text and the number in $AUTOFIT_VIRTUAL_<name>. card.py sets them. */
const char *setting_text(const char *name);
size_t setting(const char *name);

/* CUDA's device numbers follow CUDA_VISIBLE_DEVICES, and NVML's card numbers do not. */
int visible_count(void);
int card_of_device(int device);
int card_of_uuid(const char *uuid);
void write_uuid(int card, char *text, size_t room);

/* Memory that the run's processes share, under a name in the run's folder. */
void *map_shared(const char *name, size_t bytes);

/* The live processes that hold memory on the card. `holdings` has room for MOST_HOLDERS. */
int list_holdings(int card, Holding *holdings);
size_t used_bytes(int card);
/* These three return false where the card has no room. */
bool take_bytes(int card, size_t bytes);
bool take_for_allocator(int card, size_t bytes);
bool open_context(int card);
bool has_context(int card);
void give_bytes(int card, size_t bytes);
#endif

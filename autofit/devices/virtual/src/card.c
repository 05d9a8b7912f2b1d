#include "card.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  int pid;
  size_t bytes[MOST_CARDS];
} Holder;

static Holder *ledger;
static Holder *own_entry;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

const char *setting_text(const char *name) {
  char key[64];
  snprintf(key, sizeof key, "AUTOFIT_VIRTUAL_%s", name);
  const char *text = getenv(key);
  return text ? text : "";
}

size_t setting(const char *name) { return strtoull(setting_text(name), NULL, 10); }

/* The first byte of a card's UUID is its number. */
void write_uuid(int card, char *text, size_t room) {
  snprintf(text, room, "GPU-%02x000000-0000-0000-0000-000000000000", card);
}

int card_of_uuid(const char *uuid) {
  unsigned card;
  return sscanf(uuid, "GPU-%2x", &card) == 1 ? (int)card : -1;
}

static int list_visible(int *cards) {
  const char *entry = getenv("CUDA_VISIBLE_DEVICES");
  int all = (int)setting("COUNT");
  int count = 0;
  while (count < all && count < MOST_CARDS) {
    int card = count;
    if (entry) {
      card = isdigit((unsigned char)*entry) ? atoi(entry) : card_of_uuid(entry);
      entry += strcspn(entry, ",");
      entry += *entry == ',';
    }
    if (card < 0 || card >= all) break;
    cards[count++] = card;
  }
  return count;
}

int visible_count(void) {
  int cards[MOST_CARDS];
  return list_visible(cards);
}

int card_of_device(int device) {
  int cards[MOST_CARDS];
  return device >= 0 && device < list_visible(cards) ? cards[device] : 0;
}

void *map_shared(const char *name, size_t bytes) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", setting_text("FOLDER"), name);
  int file = *setting_text("FOLDER") ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
  void *memory = MAP_FAILED;
  if (file >= 0 && ftruncate(file, (off_t)bytes) == 0)
    memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) {
    perror(path);
    abort();
  }
  close(file);
  return memory;
}

/* Each machine of a run has its own ledger. A fork may belong to another run than its parent. */
static Holder *open_ledger(void) {
  static char opened[PATH_MAX];
  char name[32], wanted[PATH_MAX];
  snprintf(name, sizeof name, "ledger-%zu", setting("NODE"));
  snprintf(wanted, sizeof wanted, "%s/%s", setting_text("FOLDER"), name);
  if (strcmp(wanted, opened) != 0) {
    ledger = map_shared(name, MOST_HOLDERS * sizeof(Holder));
    strcpy(opened, wanted);
  }
  return ledger;
}

static bool is_alive(int pid) {
  if (pid == getpid()) return true;
  char path[64], line[512];
  snprintf(path, sizeof path, "/proc/%d/stat", pid);
  FILE *file = fopen(path, "re");
  if (!file) return false;
  const char *end_of_name = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
  fclose(file);
  return end_of_name && end_of_name[2] != 'Z';
}

int list_holdings(int card, Holding *holdings) {
  Holder *holders = open_ledger();
  int count = 0;
  for (Holder *holder = holders; holder < holders + MOST_HOLDERS && holder->pid; holder++)
    if (holder->bytes[card] && is_alive(holder->pid))
      holdings[count++] = (Holding){holder->pid, holder->bytes[card]};
  return count;
}

size_t used_bytes(int card) {
  Holding holdings[MOST_HOLDERS];
  size_t total = 0;
  for (int index = list_holdings(card, holdings); index--;) total += holdings[index].bytes;
  return total;
}

static bool has_entry(void) { return own_entry && own_entry->pid == getpid(); }

/* Takes the first entry that is unused or whose process has ended. */
static void claim_entry(void) {
  Holder *holders = open_ledger();
  for (Holder *holder = holders; holder < holders + MOST_HOLDERS; holder++) {
    int pid = holder->pid;
    if ((!pid || !is_alive(pid)) && __sync_bool_compare_and_swap(&holder->pid, pid, getpid())) {
      memset(holder->bytes, 0, sizeof holder->bytes);
      own_entry = holder;
      return;
    }
  }
  fputs("too many processes use the virtual cards\n", stderr);
  abort();
}

bool take_bytes(int card, size_t bytes) {
  pthread_mutex_lock(&lock);
  if (!has_entry()) claim_entry();
  bool has_room = setting("GROWS_FROM_BYTES") || used_bytes(card) + bytes <= setting("BYTES");
  if (has_room) __sync_fetch_and_add(&own_entry->bytes[card], bytes);
  pthread_mutex_unlock(&lock);
  return has_room;
}

/* A card that grows refuses once, so that torch releases its cache as on a full card. It then grants all that is
 * asked until the next kernel. So it ends as the smallest card on which the run would not have failed. */
static size_t grown_bytes;
static bool has_refused;

bool take_for_allocator(int card, size_t bytes) {
  size_t wanted = used_bytes(card) + bytes, start = setting("GROWS_FROM_BYTES");
  if (start && wanted > start && wanted > grown_bytes) {
    if (!has_refused) return !(has_refused = true);
    grown_bytes = wanted;
  }
  return take_bytes(card, bytes);
}

/* No kernel runs, so their arguments are of no interest. The second is CUDA 13's name. */
int cudaLaunchKernel(void) { return has_refused = false; }
int __cudaLaunchKernel(void) { return has_refused = false; }

void give_bytes(int card, size_t bytes) {
  if (has_entry()) __sync_fetch_and_sub(&own_entry->bytes[card], bytes);
}

bool has_context(int card) { return has_entry() && own_entry->bytes[card]; }

bool open_context(int card) { return has_context(card) || take_bytes(card, setting("CONTEXT_BYTES")); }

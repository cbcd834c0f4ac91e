/* How much of each device is in use. A program and all that it forks share the ledger. An
 * allocation counts for as long as a living process owns or maps it. */
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

enum { MAX_ALLOCATIONS = 65536, MAX_HOLDERS = 32 };

typedef struct {
    uint64_t serial;
    size_t bytes;
    int device, holder_count;
    pid_t holders[MAX_HOLDERS];
} slot_t;

static struct {
    pthread_mutex_t lock; /* robust, since tests kill ranks */
    uint64_t last_serial;
    int slot_count;
    slot_t slots[MAX_ALLOCATIONS];
} * ledger;

__attribute__((constructor)) static void create_ledger(void)
{
    pthread_mutexattr_t kind;
    ledger = mmap(NULL, sizeof(*ledger), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (ledger == MAP_FAILED)
        fatal("the host is out of memory");
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&ledger->lock, &kind);
}

static void drop_holder(slot_t *slot, int index)
{
    slot->holders[index] = slot->holders[slot->holder_count - 1];
    slot->holder_count--;
}

static void forget_the_dead(void)
{
    for (slot_t *slot = ledger->slots; slot < ledger->slots + ledger->slot_count; slot++)
        for (int i = slot->holder_count - 1; i >= 0; i--)
            if (kill(slot->holders[i], 0) != 0)
                drop_holder(slot, i);
}

static void lock_ledger(void)
{
    static bool has_been_here;
    if (pthread_mutex_lock(&ledger->lock) == EOWNERDEAD)
        pthread_mutex_consistent(&ledger->lock);
    if (!has_been_here)
        forget_the_dead();
    has_been_here = true;
}

static size_t count_free_bytes(int device)
{
    size_t bytes = DEVICE_BYTES;
    for (slot_t *slot = ledger->slots; slot < ledger->slots + ledger->slot_count; slot++)
        bytes -= slot->holder_count && slot->device == device ? slot->bytes : 0;
    return bytes;
}

size_t ledger_free_bytes(int device)
{
    lock_ledger();
    forget_the_dead();
    size_t bytes = count_free_bytes(device);
    pthread_mutex_unlock(&ledger->lock);
    return bytes;
}

bool ledger_add(int device, size_t bytes, entry_t *entry)
{
    lock_ledger();
    if (count_free_bytes(device) < bytes)
        forget_the_dead();
    int index = 0;
    while (index < ledger->slot_count && ledger->slots[index].holder_count)
        index++;
    bool fits = index < MAX_ALLOCATIONS && count_free_bytes(device) >= bytes;
    if (fits) {
        *entry = (entry_t){index, ++ledger->last_serial};
        ledger->slots[index] = (slot_t){entry->serial, bytes, device, 1, {getpid()}};
        ledger->slot_count = max_int(ledger->slot_count, index + 1);
    }
    pthread_mutex_unlock(&ledger->lock);
    return fits;
}

bool ledger_hold(entry_t entry)
{
    lock_ledger();
    slot_t *slot = &ledger->slots[entry.slot];
    bool exists = slot->serial == entry.serial && slot->holder_count > 0;
    if (exists && slot->holder_count == MAX_HOLDERS)
        fatal("an allocation is mapped more than %d times", MAX_HOLDERS);
    if (exists)
        slot->holders[slot->holder_count++] = getpid();
    pthread_mutex_unlock(&ledger->lock);
    return exists;
}

void ledger_release(entry_t entry)
{
    pid_t self = getpid();
    lock_ledger();
    slot_t *slot = &ledger->slots[entry.slot];
    int index = 0;
    while (slot->holders[index] != self)
        index++;
    drop_holder(slot, index);
    pthread_mutex_unlock(&ledger->lock);
}

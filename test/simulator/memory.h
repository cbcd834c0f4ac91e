/* Counts the memory that each state machine holds. The program is linked with --wrap for malloc and
 * its kin, so the simulator's own memory comes from the functions here. */
#ifndef SIMULATOR_MEMORY_H
#define SIMULATOR_MEMORY_H

#include <stddef.h>

typedef struct {
    long bytes, peak;
} account_t;

/* Whom malloc and free charge from now on; NULL for nobody. Returns the one before. */
account_t *memory_charge(account_t *account);

/* These end the program if there is no memory. own_new fills it with zeros. */
void *own_new(size_t bytes);
void *own_resize(void *memory, size_t bytes);
void own_free(void *memory);

/* Zeros, which last until memory_end_run. */
void *run_new(size_t bytes);
void memory_end_run(void);

#endif

/* Tells from the environment which launcher has started this process. It connects to nothing. */
#ifndef UTILS_LAUNCHERS_H
#define UTILS_LAUNCHERS_H

#include <stdbool.h>
#include <stddef.h>

enum { LAUNCHERS_MAX_RANKS = 1 << 20, LAUNCHERS_TEXT_BYTES = 480 };

/* How the ranks find rank 0. */
typedef enum {
    LAUNCHER_NONE,
    LAUNCHER_TORCH,
    LAUNCHER_PMIX,
    LAUNCHER_PMI,
    LAUNCHER_SLURM,
    LAUNCHER_UNSUPPORTED
} launcher_kind_t;

typedef struct {
    launcher_kind_t kind;
    const char *name;
    int rank, size;                     /* size 0: only the launcher's server knows them */
    int port;                           /* torchrun's MASTER_PORT */
    char problem[LAUNCHERS_TEXT_BYTES]; /* why tutti_init refuses it, or empty */
} found_launcher_t;

/* For `tutti info --check`. Says how tutti_init would find its job, going by the environment's
 * TUTTI_ settings and then by the launcher. Returns false if it would refuse; `text` then says why
 * and what to set. LAUNCHERS_TEXT_BYTES is enough. */
bool launchers_check(char *text, size_t capacity);

/* The innermost launcher. With `needs_server`, a closed PMI_FD is a problem. */
found_launcher_t launchers_find(bool needs_server);
/* For a PMIx that has failed: what to use instead, or LAUNCHER_NONE. */
found_launcher_t launchers_find_instead_of_pmix(void);

/* The descriptor in PMI_FD, if it can be a connection to the launcher, or else -1. */
int launchers_pmi_descriptor(void);

/* Whether TUTTI_RANK, TUTTI_SIZE and TUTTI_ROOT fit together; if not, `problem` says why. A rank or
 * size that is unset is -1. */
bool launchers_settings_fit(int rank, int size, bool has_root, char *problem, size_t capacity);

/* Empty if it is unset. */
const char *launchers_variable(const char *name);

#endif

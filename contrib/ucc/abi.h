/* UCC's public interface over Tutti's. This is what its files share. */
#ifndef UCC_ABI_H
#define UCC_ABI_H

#include <stdatomic.h>
#include <stdbool.h>
#include <tutti.h>
#include <ucc/api/ucc.h>

#pragma GCC visibility push(hidden)

struct ucc_lib_config {
    bool for_open_mpi;
};

struct ucc_lib_info {
    struct ucc_lib_config config;
};

/* It lasts as long as any of its teams: Open MPI destroys it first. */
struct ucc_context {
    tutti_team_t *world;
    /* Open MPI takes an error for leave to run the call by itself, which would then hang. */
    bool exits_on_error;
    atomic_int references, in_flight;
    atomic_ullong served, refused;
};

enum { KNOWN_KINDS = 61 };

struct ucc_team {
    _Atomic unsigned accepted[KNOWN_KINDS]; /* of kind_of */
    struct ucc_context *context;
    tutti_team_t *team;
    tutti_request_t *creation;
    atomic_int in_flight;
};

/* An error is printed, since UCC has no other way to say why. */
ucc_status_t translate_status(const struct ucc_context *context, tutti_status_t status);

/* Exact unless threads post at once. It is not worth a locked instruction. */
static inline void count_call(atomic_ullong *counter)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

#pragma GCC visibility pop

#endif

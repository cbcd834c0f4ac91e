/* Turns UCC's description of a collective into a call of Tutti's. */
#ifndef UCC_ARGUMENTS_H
#define UCC_ARGUMENTS_H

#include "abi.h"

/* What it returns for a collective that Tutti does not have depends on nothing that ranks may give
 * differently. `flags` are the arguments' own, or 0. */
__attribute__((visibility("hidden"))) tutti_status_t make_call(tutti_team_t *team,
                                                               const ucc_coll_args_t *arguments,
                                                               uint64_t flags,
                                                               const tutti_call_t *how);

#endif

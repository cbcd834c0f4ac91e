/* Turns UCC's description of a collective into a call of Tutti's. */
#ifndef UCC_ARGUMENTS_H
#define UCC_ARGUMENTS_H

#include "abi.h"

#pragma GCC visibility push(hidden)

/* Whether it returns TUTTI_ERR_UNSUPPORTED depends on nothing that ranks may give differently. The
 * arguments' flags are valid. */
tutti_status_t make_call(tutti_team_t *team, const ucc_coll_args_t *arguments,
                         const tutti_call_t *how);

/* All that decides whether make_call supports a call, as a number above 0. */
unsigned kind_of(const ucc_coll_args_t *arguments, int rank);

/* Whether make_call would take a call of this kind, for a team that does not exist yet. */
tutti_status_t check_kind(tutti_team_t *world, const ucc_coll_args_t *arguments, int rank);

#pragma GCC visibility pop

#endif

/* Finds a new team's members, and a name that they all give it. Tutti's team is made later, at a
 * time that differs between them, so the name must tell it from any other of the same members. */
#ifndef UCC_MEMBERS_H
#define UCC_MEMBERS_H

#include "abi.h"

#pragma GCC visibility push(hidden)

/* From an endpoint map, with no communication. */
ucc_status_t members_read_map(struct ucc_team *team, const ucc_team_params_t *params);

/* From an out-of-band allgather. The team is TEAM_EXCHANGING until a test sees that end. */
ucc_status_t members_begin_exchange(struct ucc_team *team, const ucc_oob_coll_t *oob);
void members_test_exchange(struct ucc_team *team);

void members_forget_names(struct ucc_context *context);

#pragma GCC visibility pop

#endif

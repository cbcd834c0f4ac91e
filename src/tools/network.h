/* What carries a job's data between hosts, as the subcommands show it. */
#ifndef TOOLS_NETWORK_H
#define TOOLS_NETWORK_H

#include "tools/tool.h"

typedef struct {
    bool is_used; /* else only shared memory carries data */
    tutti_network_report_t report;
    char carriers[1024];      /* of all ranks */
    char large_messages[512]; /* likewise */
} network_view_t;

/* Collective. The view is complete on rank 0. */
void network_look(tutti_team_t *team, network_view_t *view);

/* Lines of comment, or the member "transport" of a JSON object with a comma before it. */
void network_print_transport(buffer_t *out, const network_view_t *view, bool json);
/* The same for "link", with the origin of each figure. */
void network_print_link(buffer_t *out, const network_view_t *view, bool json);

/* How ucx would move large messages, or why that is not known. It runs a job of one rank, and
 * changes this process's environment for that. */
void network_try_ucx(char *text, size_t capacity);

#endif

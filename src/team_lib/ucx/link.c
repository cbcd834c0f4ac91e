#include "team_lib/ucx/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan/cost.h"
#include "utils/text.h"

enum { MAX_LANES = 16 };

typedef struct {
    char carrier[64]; /* "tcp/eth0" */
    bool moves_bulk;  /* UCX uses it for reads and writes of any size */
} lane_t;

/* UCX 1.13 tells an endpoint's lanes only in print, and no version tells their roles otherwise:
 *   "#   lane[1]:  2:cma/memory.0 md[2]  -> md[2]/cma/sysdev[255] rma_bw#0" */
static int list_lanes(ucp_ep_h endpoint, lane_t lanes[MAX_LANES])
{
    char *report = NULL;
    size_t bytes;
    FILE *stream = endpoint ? open_memstream(&report, &bytes) : NULL;
    if (!stream)
        return 0;
    ucp_ep_print_info(endpoint, stream);
    fclose(stream);
    int count = 0;
    for (char *rest = report, *line; count < MAX_LANES && (line = strsep(&rest, "\n"));) {
        lane_t *lane = &lanes[count];
        if (sscanf(line, "# lane[%*[0-9]]: %*[0-9]:%63s", lane->carrier) != 1)
            continue;
        char *path_index = strrchr(lane->carrier, '.');
        if (path_index)
            *path_index = '\0';
        lane->moves_bulk = strstr(line, "rma_bw") != NULL;
        count++;
    }
    free(report);
    return count;
}

tutti_link_t link_estimate(const tutti_job_t *job, ucp_ep_h endpoint, int rails, bool reads)
{
    (void)job, (void)endpoint, (void)rails, (void)reads;
    return cost_network;
}

void link_list_carriers(ucp_ep_h endpoint, char *list, size_t capacity)
{
    lane_t lanes[MAX_LANES];
    for (int i = 0, count = list_lanes(endpoint, lanes); i < count; i++)
        if (!strstr(list, lanes[i].carrier))
            text_append(list, capacity, "%s%s", *list ? ", " : "", lanes[i].carrier);
}

bool link_is_one_sided(ucp_ep_h endpoint)
{
    lane_t lanes[MAX_LANES];
    for (int i = 0, count = list_lanes(endpoint, lanes); i < count; i++)
        if (lanes[i].moves_bulk && strncmp(lanes[i].carrier, "tcp/", strlen("tcp/")) != 0)
            return true;
    return false;
}

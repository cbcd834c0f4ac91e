/* Where the ranks are: their hosts, whether they compete for cores, and the way to other hosts. */
#include <stdlib.h>

#include "core/context.h"
#include "utils/text.h"

/* Counts the ranks that may run on this rank's cores, against all the cores that those may use. */
static bool is_crowded(const mesh_t *mesh)
{
    cpu_set_t cores;
    CPU_ZERO(&cores);
    int rivals = 0;
    for (const card_t *card = mesh->cards; card < mesh->cards + mesh->size; card++) {
        cpu_set_t common;
        CPU_AND(&common, &card->cores, &mesh->own.cores);
        if (card->kernel != mesh->own.kernel || CPU_COUNT(&common) == 0)
            continue;
        CPU_OR(&cores, &cores, &card->cores);
        rivals++;
    }
    return rivals > CPU_COUNT(&cores);
}

static void find_interfaces(context_t *context)
{
    const mesh_t *mesh = &context->mesh;
    char *list = context->interfaces;
    size_t capacity = sizeof(context->interfaces);
    text_format(list, capacity, "%s", setting_text(&context->settings, SETTING_NET_DEVICES));
    context->job.interfaces = list;
    context->job.interfaces_chosen = *list;
    if (*list)
        return;
    ip_t own;
    LIST_FOR_EACH (link, &mesh->links, link_t, link)
        if (socket_address(link->fd, &own))
            interfaces_add_name(&mesh->interfaces, &own, list, capacity);
    /* All of this rank's neighbours may be on its own machine. */
    for (const card_t *card = mesh->cards; !*list && card < mesh->cards + mesh->size; card++) {
        endpoint_t endpoint;
        if (card->machine == mesh->own.machine ||
            !card_endpoint(card, &mesh->own, &mesh->interfaces, 0, &endpoint))
            continue;
        ip_t peer = ip_of((const struct sockaddr *)&endpoint.storage);
        if (socket_route(&peer, &own))
            interfaces_add_name(&mesh->interfaces, &own, list, capacity);
    }
    if (!*list)
        text_format(list, capacity, "lo");
}

tutti_status_t topology_discover(context_t *context, bootstrap_t *boot)
{
    const mesh_t *mesh = &context->mesh;
    tutti_job_t *job = &context->job;
    size_t size = (size_t)mesh->size;
    int *hosts = calloc(2 * size, sizeof(int));
    context->places = calloc(size, sizeof(tutti_place_t));
    context->heaps = calloc(size, sizeof(uint64_t));
    *job = (tutti_job_t){mesh->rank, mesh->size, .places = context->places,
                         .crowded = is_crowded(mesh)};
    tutti_status_t status = hosts && context->places && context->heaps
                                ? host_probe_run(boot, hosts, context->heaps)
                                : error_no_memory();
    if (status == TUTTI_OK) {
        int *host_sizes = hosts + size;
        for (size_t rank = 0; rank < size; rank++) {
            tutti_place_t *place = &context->places[rank];
            *place = (tutti_place_t){hosts[rank], host_sizes[hosts[rank]]++,
                                     .pid = mesh->cards[rank].pid};
            text_format(place->host_name, sizeof(place->host_name), "%.63s",
                        mesh->cards[rank].host_name);
            job->host_count += place->host_rank == 0;
        }
        job->host_size = host_sizes[hosts[job->rank]];
        find_interfaces(context);
    }
    free(hosts);
    return status;
}

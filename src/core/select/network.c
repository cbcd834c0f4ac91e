#include "core/select/network.h"

#include "plan/cost.h"
#include "plan/link.h"

static tutti_status_t apply(tutti_link_t *link, const value_t *figures, unsigned *given)
{
    tutti_reason_t reason;
    if (link_parse(link, figures->text, given, &reason))
        return TUTTI_OK;
    return error_set(TUTTI_ERR_CONFIG, "TUTTI_NET_LINK=%.200s (from %s): %s", figures->text,
                     figures->origin, reason.text);
}

tutti_status_t network_init(network_t *network, const settings_t *settings)
{
    network->best = NULL;
    return apply(&(tutti_link_t){0}, &settings->values[SETTING_NET_LINK], &network->given);
}

/* A collective goes at the pace of its slowest rank, and of its slowest host. One rank may report
 * two rails of its own where another reports a capacity of two, so hosts compare by the product. */
static tutti_link_t slowest_of(const tutti_link_t *reports, int count)
{
    tutti_link_t link = reports[0];
    double host_per_byte = 0;
    for (const tutti_link_t *report = reports; report < reports + count; report++) {
        link.latency = max_double(link.latency, report->latency);
        link.per_message = max_double(link.per_message, report->per_message);
        link.per_byte = max_double(link.per_byte, report->per_byte);
        link.message_bytes = min_size(link.message_bytes, report->message_bytes);
        host_per_byte = max_double(host_per_byte, report->per_byte / max_int(report->capacity, 1));
    }
    link.capacity = host_per_byte > 0 ? (int)(link.per_byte / host_per_byte + 0.5) : 1;
    return link;
}

static void install(network_t *network, context_t *context, int lib, tutti_transport_t copy)
{
    tutti_transport_t *transport = &network->transports[lib];
    *transport = copy;
    context->libs[lib].transport = transport;
    if (!network->best || transport->score > network->best->score) {
        network->best = transport;
        context->job.network = &transport->link;
    }
}

void network_adopt(network_t *network, context_t *context, int lib, const tutti_link_t *reports)
{
    tutti_transport_t copy = *context->libs[lib].transport;
    copy.link = slowest_of(reports, context->job.size);
    apply(&copy.link, &context->settings.values[SETTING_NET_LINK], &network->given);
    install(network, context, lib, copy);
}

void network_expect(network_t *network, int lib, const tutti_link_t *link, bool is_direct)
{
    network->transports[lib].link = *link;
    network->transports[lib].direct = is_direct ? TUTTI_DIRECT_BY_RDMA : TUTTI_NOT_DIRECT;
}

/* A rank may be in several teams that each come to span hosts, and has one link for all. So the
 * link of a deferred library cannot depend on any team's members. */
bool network_follow(network_t *network, context_t *context, int lib, const tutti_transport_t *own)
{
    const tutti_transport_t *expected = &network->transports[lib];
    if (expected->direct && !own->direct)
        return false;
    tutti_transport_t copy = *own;
    copy.direct = expected->direct ? own->direct : TUTTI_NOT_DIRECT;
    copy.link = expected->link;
    if (context->libs[lib].is_deferred) {
        copy.link = cost_network;
        apply(&copy.link, &context->settings.values[SETTING_NET_LINK], &network->given);
    }
    install(network, context, lib, copy);
    return true;
}

tutti_status_t network_override(network_t *network, const value_t *figures)
{
    tutti_status_t status = TUTTI_OK;
    for (int lib = 0; status == TUTTI_OK && lib < MAX_LIBS; lib++)
        status = apply(&network->transports[lib].link, figures, &(unsigned){0});
    return status;
}

#include "team_lib/ucx/direct.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "utils/assertion.h"

enum { MESSAGE_GET, MESSAGE_DATA };

typedef struct {
    uint64_t source_id, sink_id, bytes;
} header_t;

struct tutti_rma_request {
    list_t link;
    hash_link_t by_id;
    direct_t *direct;
    uint64_t id;
    int peer;
    struct iovec memory;
    header_t header; /* of the message that it sends */
    enum { RMA_WAITING, RMA_ASKED, RMA_MOVING, RMA_DONE } state;
    bool is_source, on_device, ended, failed;
    int references; /* from operations of UCX */
};

static tutti_rma_request_t *new_request(direct_t *direct, int peer, struct iovec memory,
                                        bool on_device, bool is_source)
{
    tutti_rma_request_t *rma = malloc(sizeof(*rma));
    if (!rma)
        return NULL;
    *rma = (tutti_rma_request_t){.direct = direct,
                                 .id = ++direct->last_id,
                                 .peer = peer,
                                 .memory = memory,
                                 .state = RMA_WAITING,
                                 .is_source = is_source,
                                 .on_device = on_device};
    list_append(&direct->requests, &rma->link);
    hash_table_add(&direct->by_id, &rma->by_id, rma->id); /* consecutive ids spread evenly */
    return rma;
}

static void free_if_unused(tutti_rma_request_t *rma)
{
    if (!rma->ended || rma->references)
        return;
    list_remove(&rma->link);
    free(rma);
}

/* The request that waits for a message with this header, or NULL. */
static tutti_rma_request_t *find_waiting(const direct_t *direct, const header_t *header,
                                         bool is_source)
{
    hash_link_t *link =
        hash_table_find(&direct->by_id, is_source ? header->source_id : header->sink_id);
    if (!link)
        return NULL;
    tutti_rma_request_t *rma = CONTAINER_OF(link, tutti_rma_request_t, by_id);
    bool fits = rma->is_source == is_source && rma->memory.iov_len == header->bytes;
    return fits && rma->state == RMA_WAITING ? rma : NULL;
}

/* ---- UCX's operations ---- */

static void end_operation(tutti_rma_request_t *rma, void *request, ucs_status_t status)
{
    if (request)
        ucp_request_free(request);
    rma->failed |= status != UCS_OK;
    ASSERT(rma->references > 0);
    rma->references--;
    free_if_unused(rma);
}

/* UCX may complete a GET after its DATA has begun to arrive. */
static void on_get_sent(void *request, ucs_status_t status, void *arg)
{
    tutti_rma_request_t *sink = arg;
    if (status != UCS_OK && sink->state == RMA_WAITING)
        sink->state = RMA_DONE;
    end_operation(sink, request, status);
}

static void on_moved(void *request, ucs_status_t status, void *arg)
{
    tutti_rma_request_t *rma = arg;
    ASSERT(rma->state == RMA_MOVING);
    rma->state = RMA_DONE;
    end_operation(rma, request, status);
}

static void on_received(void *request, ucs_status_t status, size_t bytes, void *arg)
{
    (void)bytes;
    on_moved(request, status, arg);
}

static ucp_request_param_t begin_operation(tutti_rma_request_t *rma)
{
    rma->references++;
    bool moves_device_memory = rma->state == RMA_MOVING && rma->on_device;
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_FLAGS,
        .user_data = rma,
        .memory_type = moves_device_memory ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
}

static void send_message(tutti_rma_request_t *rma, unsigned kind, struct iovec data,
                         const ucp_request_param_t *params)
{
    ucp_ep_h endpoint = rma->direct->endpoint(rma->direct->arg, rma->peer);
    ucs_status_ptr_t request = UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED);
    if (endpoint)
        request = ucp_am_send_nbx(endpoint, kind, &rma->header, sizeof(header_t), data.iov_base,
                                  data.iov_len, params);
    if (!UCS_PTR_IS_PTR(request))
        params->cb.send(NULL, UCS_PTR_STATUS(request), rma);
}

static void send_get(tutti_rma_request_t *sink)
{
    ucp_request_param_t params = begin_operation(sink);
    params.cb.send = on_get_sent;
    send_message(sink, MESSAGE_GET, (struct iovec){0}, &params);
}

static void send_data(tutti_rma_request_t *source)
{
    source->state = RMA_MOVING;
    ucp_request_param_t params = begin_operation(source);
    params.cb.send = on_moved;
    params.flags = UCP_AM_SEND_FLAG_RNDV;
    send_message(source, MESSAGE_DATA, source->memory, &params);
}

/* Sending DATA may make an endpoint, which a callback must not do. So `test` sends it. */
static ucs_status_t on_get(void *direct, const void *given, size_t length, void *data, size_t bytes,
                           const ucp_am_recv_param_t *about)
{
    (void)data, (void)bytes, (void)about;
    header_t header;
    if (length != sizeof(header))
        return UCS_OK;
    memcpy(&header, given, length);
    tutti_rma_request_t *source = find_waiting(direct, &header, true);
    if (source) {
        source->header = header;
        source->state = RMA_ASKED;
    }
    return UCS_OK;
}

static ucs_status_t on_data(void *direct, const void *given, size_t length, void *data,
                            size_t bytes, const ucp_am_recv_param_t *about)
{
    header_t header;
    if (length != sizeof(header) || !(about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(&header, given, length);
    tutti_rma_request_t *sink = find_waiting(direct, &header, false);
    if (!sink || bytes != sink->memory.iov_len)
        return UCS_OK;
    sink->state = RMA_MOVING;
    ucp_request_param_t params = begin_operation(sink);
    params.cb.recv_am = on_received;
    ucs_status_ptr_t request =
        ucp_am_recv_data_nbx(sink->direct->worker, data, sink->memory.iov_base, bytes, &params);
    if (!UCS_PTR_IS_PTR(request))
        on_moved(NULL, UCS_PTR_STATUS(request), sink);
    return UCS_INPROGRESS;
}

/* ---- The table ---- */

static tutti_rma_request_t *expose(void *self, int peer, struct iovec bytes, bool on_device,
                                   tutti_handle_t *handle)
{
    tutti_rma_request_t *source = new_request(self, peer, bytes, on_device, true);
    if (source)
        *handle = (tutti_handle_t){.offset = source->id};
    return source;
}

static tutti_rma_request_t *get(void *self, int peer, struct iovec bytes, bool on_device,
                                const tutti_handle_t *handle)
{
    tutti_rma_request_t *sink = new_request(self, peer, bytes, on_device, false);
    if (sink) {
        sink->header =
            (header_t){.source_id = handle->offset, .sink_id = sink->id, .bytes = bytes.iov_len};
        send_get(sink);
    }
    return sink;
}

static tutti_status_t test(void *self, tutti_rma_request_t *rma)
{
    (void)self;
    ASSERT(!rma->ended);
    if (rma->state == RMA_ASKED)
        send_data(rma);
    if (rma->state != RMA_DONE)
        return TUTTI_IN_PROGRESS;
    return rma->failed ? TUTTI_ERR_PEER_LOST : TUTTI_OK;
}

static bool is_moving(const tutti_rma_request_t *rma)
{
    return rma->state == RMA_MOVING;
}

static void end(tutti_rma_request_t *rma)
{
    ASSERT(!rma->ended);
    rma->ended = true;
    hash_table_remove(&rma->direct->by_id, &rma->by_id);
    free_if_unused(rma);
}

bool direct_is_wanted(const tutti_job_t *job)
{
    return job->host_count > 1 &&
           (job->cuda_direct == TUTTI_DIRECT_ALWAYS ||
            (job->cuda_direct == TUTTI_DIRECT_AUTO && worker_has_gpudirect()));
}

bool direct_open(direct_t *direct, ucp_context_h context)
{
    list_init(&direct->requests);
    direct->table = (tutti_direct_t){.expose = expose,
                                     .get = get,
                                     .test = test,
                                     .is_moving = is_moving,
                                     .end = end,
                                     .self = direct,
                                     .calls_cuda = !worker_has_gpudirect()};
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    bool opened = ucp_context_query(context, &attributes) == UCS_OK &&
                  attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1;
    for (unsigned id = MESSAGE_GET; opened && id <= MESSAGE_DATA; id++) {
        ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                        UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                        UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                          .id = id,
                                          .cb = id == MESSAGE_DATA ? on_data : on_get,
                                          .arg = direct};
        opened = ucp_worker_set_am_recv_handler(direct->worker, &handler) == UCS_OK;
    }
    return opened;
}

void direct_close(direct_t *direct)
{
    if (!direct->worker)
        return;
    LIST_FOR_EACH (rma, &direct->requests, tutti_rma_request_t, link)
        free(rma);
    hash_table_free(&direct->by_id);
}

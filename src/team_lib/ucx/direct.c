#include "team_lib/ucx/direct.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MESSAGE_REQUEST, MESSAGE_DATA };

typedef struct {
    uint64_t loan, fetch, bytes;
} header_t;

/* A loan or a fetch. */
struct tutti_rma_request {
    list_t link;
    uint64_t id;
    int peer;
    void *address;
    size_t bytes;
    header_t header;
    bool on_device, lends, requested, abandoned;
    int held;   /* operations of UCX that refer to this */
    bool moves; /* one of them has the memory */
    tutti_status_t status;
};

static tutti_rma_request_t *begin(direct_t *direct, int peer, struct iovec bytes, bool on_device)
{
    tutti_rma_request_t *rma = malloc(sizeof(*rma));
    if (!rma)
        return NULL;
    *rma = (tutti_rma_request_t){.id = ++direct->last_id,
                                 peer,
                                 bytes.iov_base,
                                 bytes.iov_len,
                                 .on_device = on_device,
                                 .status = TUTTI_IN_PROGRESS};
    list_append(&direct->rma_requests, &rma->link);
    return rma;
}

static void free_if_unused(tutti_rma_request_t *rma)
{
    if (!rma->abandoned || rma->held)
        return;
    list_remove(&rma->link);
    free(rma);
}

/* NULL if it has been ended, or does not fit. */
static tutti_rma_request_t *find(direct_t *direct, const void *given, size_t length, bool lends,
                                 header_t *header)
{
    if (length != sizeof(*header))
        return NULL;
    memcpy(header, given, length);
    LIST_FOR_EACH (rma, &direct->rma_requests, tutti_rma_request_t, link)
        if (rma->id == (lends ? header->loan : header->fetch) && rma->lends == lends &&
            rma->bytes == header->bytes && !rma->abandoned && !rma->moves &&
            rma->status == TUTTI_IN_PROGRESS)
            return rma;
    return NULL;
}

/* ---- UCX's operations ---- */

static void on_request_sent(void *request, ucs_status_t status, void *arg)
{
    tutti_rma_request_t *rma = arg;
    if (request)
        ucp_request_free(request);
    if (status != UCS_OK)
        rma->status = TUTTI_ERR_PEER_LOST;
    rma->held--;
    free_if_unused(rma);
}

static void on_moved(void *request, ucs_status_t status, void *arg)
{
    tutti_rma_request_t *rma = arg;
    rma->moves = false;
    rma->status = TUTTI_OK;
    on_request_sent(request, status, rma);
}

static void on_received(void *request, ucs_status_t status, size_t bytes, void *arg)
{
    (void)bytes;
    on_moved(request, status, arg);
}

static ucp_request_param_t parameters(tutti_rma_request_t *rma, bool moves)
{
    rma->held++;
    rma->moves = moves;
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_FLAGS,
        .user_data = rma,
        .memory_type = moves && rma->on_device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
}

/* A loan's data, or a fetch's request. */
static void send_message(direct_t *direct, tutti_rma_request_t *rma)
{
    bool lends = rma->lends;
    ucp_request_param_t params = parameters(rma, lends);
    params.cb.send = lends ? on_moved : on_request_sent;
    params.flags = lends ? UCP_AM_SEND_FLAG_RNDV : 0;
    ucp_ep_h endpoint = direct->endpoint(direct->arg, rma->peer);
    ucs_status_ptr_t request =
        endpoint ? ucp_am_send_nbx(endpoint, lends ? MESSAGE_DATA : MESSAGE_REQUEST, &rma->header,
                                   sizeof(header_t), lends ? rma->address : NULL,
                                   lends ? rma->bytes : 0, &params)
                 : UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED);
    if (!UCS_PTR_IS_PTR(request))
        params.cb.send(NULL, UCS_PTR_STATUS(request), rma);
}

/* The answer may have to make an endpoint, which a callback must not; `test` sends it. */
static ucs_status_t on_request(void *arg, const void *given, size_t length, void *data,
                               size_t bytes, const ucp_am_recv_param_t *about)
{
    (void)data, (void)bytes, (void)about;
    header_t header;
    tutti_rma_request_t *loan = find(arg, given, length, true, &header);
    if (loan) {
        loan->header = header;
        loan->requested = true;
    }
    return UCS_OK;
}

static ucs_status_t on_data(void *arg, const void *given, size_t length, void *data, size_t bytes,
                            const ucp_am_recv_param_t *about)
{
    direct_t *direct = arg;
    header_t header;
    tutti_rma_request_t *fetch = find(direct, given, length, false, &header);
    if (!fetch || bytes != fetch->bytes || !(about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    ucp_request_param_t params = parameters(fetch, true);
    params.cb.recv_am = on_received;
    ucs_status_ptr_t request =
        ucp_am_recv_data_nbx(direct->worker, data, fetch->address, bytes, &params);
    if (!UCS_PTR_IS_PTR(request))
        on_moved(NULL, UCS_PTR_STATUS(request), fetch);
    return UCS_INPROGRESS;
}

/* ---- The table ---- */

static tutti_rma_request_t *lend(void *self, int peer, struct iovec bytes, bool on_device,
                                 tutti_handle_t *handle)
{
    tutti_rma_request_t *loan = begin(self, peer, bytes, on_device);
    if (loan) {
        loan->lends = true;
        *handle = (tutti_handle_t){.offset = loan->id};
    }
    return loan;
}

static tutti_rma_request_t *fetch(void *self, int peer, struct iovec bytes, bool on_device,
                                  const tutti_handle_t *handle)
{
    tutti_rma_request_t *rma = begin(self, peer, bytes, on_device);
    if (rma) {
        rma->header = (header_t){handle->offset, rma->id, bytes.iov_len};
        send_message(self, rma);
    }
    return rma;
}

static tutti_status_t test(void *self, tutti_rma_request_t *rma)
{
    if (rma->requested) {
        rma->requested = false;
        send_message(self, rma);
    }
    return rma->moves ? TUTTI_IN_PROGRESS : rma->status;
}

static bool is_moving(const tutti_rma_request_t *rma)
{
    return rma->moves;
}

static void end(tutti_rma_request_t *rma)
{
    rma->abandoned = true;
    free_if_unused(rma);
}

/* Without it, UCX copies through host memory itself, one segment at a time. */
static bool has_gpudirect(void)
{
    return access("/sys/module/nvidia_peermem", F_OK) == 0 ||
           access("/sys/kernel/mm/memory_peers/nv_mem", F_OK) == 0;
}

bool direct_is_wanted(const tutti_job_t *job)
{
    return job->host_count > 1 && (job->cuda_direct == TUTTI_DIRECT_ALWAYS ||
                                   (job->cuda_direct == TUTTI_DIRECT_AUTO && has_gpudirect()));
}

bool direct_open(direct_t *direct, ucp_context_h context)
{
    list_init(&direct->rma_requests);
    direct->table = (tutti_direct_t){lend, fetch, test, is_moving, end, direct, !has_gpudirect()};
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    bool opened = ucp_context_query(context, &attributes) == UCS_OK &&
                  attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1;
    for (unsigned id = MESSAGE_REQUEST; opened && id <= MESSAGE_DATA; id++) {
        ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                        UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                        UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                          .id = id,
                                          .cb = id == MESSAGE_DATA ? on_data : on_request,
                                          .arg = direct};
        opened = ucp_worker_set_am_recv_handler(direct->worker, &handler) == UCS_OK;
    }
    return opened;
}

void direct_close(direct_t *direct)
{
    if (direct->worker)
        LIST_FOR_EACH (rma, &direct->rma_requests, tutti_rma_request_t, link)
            free(rma);
}

#include "team_lib/ucx/reads.h"

#include <string.h>

#include "team_lib/ucx/link.h"
#include "team_lib/ucx/setup/versions.h"

/* A read takes two more trips than a packet, in which about this much could be copied. Where the
 * kernel does it, and pins every page each time, packets were faster up to the second. */
#define MIN_BYTES (32 * KIB)
#define MIN_BYTES_BY_KERNEL (384 * KIB)

/* Where a read is a system call, a piece is also what one round of progress copies. */
#define PIECE_BYTES MIB
enum { PIECES_IN_FLIGHT = 4 };

/* A read that has failed this often is given up. */
enum { MAX_FAILURES = 3 };

/* How long a cancelled read may take to end by itself, and then after its endpoint is closed. */
#define DRAIN_SECONDS 20e-3
#define CLOSE_SECONDS 1.0

/* A descriptor has one of these for each contiguous part of the message, each followed by its key
 * and padded to 8 bytes. */
typedef struct {
    uint64_t address, bytes, key_bytes;
} extent_t;

struct exposure {
    buffer_t descriptor;
    int count;
    ucp_mem_h regions[];
};

struct remote_read {
    list_t link; /* in its source's queue, while it has pieces to issue */
    struct source *source;
    uint64_t id;
    read_target_t target;
    size_t bytes_left; /* to issue */
    const extent_t *extent;
    const struct iovec *part;
    size_t in_extent, in_part; /* offsets */
    unsigned in_flight, failures;
    bool has_failed, is_cancelled;
    uint64_t descriptor[];
};

typedef struct {
    remote_read_t *read;
    void *request; /* or, in UCX's manner, how it has ended */
    ucp_rkey_h key;
} piece_t;

/* A peer that is read from. */
typedef struct source {
    list_t link, busy_link;
    int rank;
    ucp_ep_h endpoint;
    bool can_read, has_failed; /* the endpoint */
    list_t queue;
    piece_t pieces[PIECES_IN_FLIGHT]; /* a ring */
    unsigned oldest, in_flight;
} source_t;

static const worker_t *worker_of(const ucx_reads_t *reads)
{
    return &reads->channel->rails->list[0].worker;
}

static ucs_memory_type_t memory_type(bool on_device)
{
    return on_device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

/* ---- Where reads are possible ---- */

void ucx_reads_wish(worker_wishes_t *wishes, bool emulates)
{
    static const worker_setting_t without_emulation[] = {
        {"PROTO_ENABLE", "y"}, {"PROTOS", "^get/am/bcopy,get/rndv"}, {0}};
    if (!version_reads())
        return;
    wishes->features |= UCP_FEATURE_RMA;
    wishes->settings = emulates ? NULL : without_emulation;
}

const char *ucx_reads_obstacle(const ucx_reads_t *reads, ucp_ep_h endpoint)
{
    if (!link_is_one_sided(endpoint))
        return "this transport cannot read a peer's memory, and a send cannot be cancelled safely";
    if (!version_reads())
        return "reads can be cancelled safely only from UCX 1.19 on";
    if (reads->emulates)
        return "TUTTI_CUDA_DIRECT=always has UCX emulate reads, which cannot be cancelled safely";
    if (!worker_of(reads)->has_settings)
        return "with UCX_PROTOS or UCX_PROTO_ENABLE set, reads may not be cancelled safely";
    return NULL;
}

/* ---- The sender ---- */

/* UCX keeps what it has registered in a cache, which makes the next time cheap. */
static bool map(const ucx_reads_t *reads, struct iovec bytes, bool on_device, bool is_written,
                ucp_mem_h *region)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = bytes.iov_base,
        .length = bytes.iov_len,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ |
                (is_written ? UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE : 0),
        .memory_type = memory_type(on_device)};
    complaints_log_for(reads->channel->job);
    ucs_status_t status = ucp_mem_map(worker_of(reads)->context, &params, region);
    complaints_log_for(NULL);
    return status == UCS_OK;
}

static void register_buffer(void *self, struct iovec bytes, bool is_written)
{
    ucp_mem_h region;
    if (map(self, bytes, false, is_written, &region))
        ucp_mem_unmap(worker_of(self)->context, region);
}

static void conceal(void *self, exposure_t *exposure)
{
    for (int i = 0; i < exposure->count; i++)
        ucp_mem_unmap(worker_of(self)->context, exposure->regions[i]);
    buffer_free(&exposure->descriptor);
    free(exposure);
}

static bool add_extent(const ucx_reads_t *reads, exposure_t *exposure, struct iovec part,
                       bool on_device)
{
    static const char padding[sizeof(uint64_t)];
    ucp_mem_h *region = &exposure->regions[exposure->count];
    if (!map(reads, part, on_device, false, region))
        return false;
    exposure->count++;
    void *key;
    size_t key_bytes;
    if (ucp_rkey_pack(worker_of(reads)->context, *region, &key, &key_bytes) != UCS_OK)
        return false;
    extent_t extent = {(uintptr_t)part.iov_base, part.iov_len,
                       round_up(key_bytes, sizeof(padding))};
    buffer_add(&exposure->descriptor, &extent, sizeof(extent));
    buffer_add(&exposure->descriptor, key, key_bytes);
    buffer_add(&exposure->descriptor, padding, extent.key_bytes - key_bytes);
    ucp_rkey_buffer_release(key);
    return !exposure->descriptor.failed;
}

static exposure_t *expose(void *self, read_target_t bytes, struct iovec *descriptor)
{
    exposure_t *exposure = calloc(1, sizeof(*exposure) + (size_t)bytes.count * sizeof(ucp_mem_h));
    if (!exposure)
        return NULL;
    for (const struct iovec *part = bytes.parts; part < bytes.parts + bytes.count; part++)
        if (part->iov_len > 0 && !add_extent(self, exposure, *part, bytes.on_device)) {
            conceal(self, exposure);
            return NULL;
        }
    *descriptor = (struct iovec){exposure->descriptor.data, exposure->descriptor.bytes};
    return exposure;
}

/* ---- The receiver's endpoints ---- */

static void on_error(void *source, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)status;
    ((source_t *)source)->has_failed |= endpoint == ((source_t *)source)->endpoint;
}

/* NULL for lack of memory. */
static source_t *source_at(ucx_reads_t *reads, int rank)
{
    if (rank >= reads->rank_count) {
        source_t **by_rank =
            realloc(reads->by_rank, (size_t)reads->channel->rank_count * sizeof(source_t *));
        if (!by_rank)
            return NULL;
        reads->by_rank = by_rank;
        while (reads->rank_count < reads->channel->rank_count)
            by_rank[reads->rank_count++] = NULL;
    }
    source_t **source = &reads->by_rank[rank];
    if (!*source && (*source = calloc(1, sizeof(**source)))) {
        (*source)->rank = rank;
        list_append(&reads->sources, &(*source)->link);
        list_init(&(*source)->busy_link);
        list_init(&(*source)->queue);
    }
    return *source;
}

static void disconnect(source_t *source)
{
    rails_disconnect(&source->endpoint);
    source->has_failed = false;
}

/* UCX pairs two workers' endpoints in the order in which they were made, and closing one may break
 * the other. So that of the packets is made first. */
static bool connect_to(const ucx_reads_t *reads, source_t *source)
{
    if (source->has_failed)
        disconnect(source);
    if (source->endpoint)
        return source->can_read;
    if (!version_reads() || !ucx_channel_endpoint(reads->channel, source->rank, 0) ||
        rails_connect(reads->channel->rails, 0, source->rank, (ucp_err_handler_t){on_error, source},
                      &source->endpoint) != UCS_OK)
        return false;
    /* The way to this peer may be unlike that to others, and UCX may spin on a read that it cannot
     * do. */
    return source->can_read = reads->emulates || link_is_one_sided(source->endpoint);
}

/* ---- A read ---- */

static void begin(remote_read_t *read)
{
    read->bytes_left = 0;
    for (int i = 0; i < read->target.count; i++)
        read->bytes_left += read->target.parts[i].iov_len;
    read->extent = (const extent_t *)read->descriptor;
    read->part = read->target.parts;
    read->in_extent = read->in_part = 0;
    read->has_failed = false;
    list_append(&read->source->queue, &read->link);
}

static void seek_next_byte(remote_read_t *read)
{
    if (read->in_extent == read->extent->bytes) {
        read->extent =
            (const extent_t *)((const char *)(read->extent + 1) + read->extent->key_bytes);
        read->in_extent = 0;
    }
    for (; read->in_part == read->part->iov_len; read->part++)
        read->in_part = 0;
}

static ucs_status_ptr_t get(const ucx_reads_t *reads, piece_t *piece, size_t bytes)
{
    const remote_read_t *read = piece->read;
    if (!connect_to(reads, read->source))
        return UCS_STATUS_PTR(UCS_ERR_UNREACHABLE);
    ucp_ep_h endpoint = read->source->endpoint;
    ucs_status_t status = ucp_ep_rkey_unpack(endpoint, read->extent + 1, &piece->key);
    if (status != UCS_OK) {
        piece->key = NULL;
        return UCS_STATUS_PTR(status);
    }
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                  .memory_type = memory_type(read->target.on_device)};
    return ucp_get_nbx(endpoint, (char *)read->part->iov_base + read->in_part, bytes,
                       read->extent->address + read->in_extent, piece->key, &params);
}

/* Reads take turns, piece by piece. */
static void issue_piece(const ucx_reads_t *reads, source_t *source)
{
    remote_read_t *read = LIST_FIRST(&source->queue, remote_read_t, link);
    seek_next_byte(read);
    size_t bytes = min_size(min_size(read->extent->bytes - read->in_extent, PIECE_BYTES),
                            read->part->iov_len - read->in_part);
    piece_t *piece = &source->pieces[(source->oldest + source->in_flight++) % PIECES_IN_FLIGHT];
    *piece = (piece_t){.read = read};
    piece->request = get(reads, piece, bytes);
    read->in_flight++;
    read->in_extent += bytes;
    read->in_part += bytes;
    read->bytes_left -= bytes;
    list_remove(&read->link);
    if (read->bytes_left > 0)
        list_append(&source->queue, &read->link);
}

/* None of its pieces is in flight, and none is to be issued. */
static void conclude(const ucx_reads_t *reads, remote_read_t *read)
{
    if (read->has_failed && ++read->failures < MAX_FAILURES) {
        begin(read);
        return;
    }
    p2p_read_ended(reads->channel->p2p, read->id, !read->has_failed);
    free(read);
}

/* False if it has not ended. */
static bool retire_oldest_piece(const ucx_reads_t *reads, source_t *source)
{
    piece_t *piece = &source->pieces[source->oldest % PIECES_IN_FLIGHT];
    bool is_request = UCS_PTR_IS_PTR(piece->request);
    ucs_status_t status =
        is_request ? ucp_request_check_status(piece->request) : UCS_PTR_STATUS(piece->request);
    if (status == UCS_INPROGRESS)
        return false;
    if (is_request)
        ucp_request_free(piece->request);
    if (piece->key)
        ucp_rkey_destroy(piece->key);
    source->oldest++;
    source->in_flight--;
    remote_read_t *read = piece->read;
    if (!read)
        return true;
    if (status != UCS_OK) {
        read->has_failed = true;
        list_remove(&read->link);
    }
    if (--read->in_flight == 0 && list_empty(&read->link) && !read->is_cancelled)
        conclude(reads, read);
    return true;
}

static bool retire_pieces(const ucx_reads_t *reads, source_t *source)
{
    bool retired = false;
    while (source->in_flight > 0 && retire_oldest_piece(reads, source))
        retired = true;
    return retired;
}

/* The pieces of a forgotten read do not count. */
static bool has_reads(const source_t *source)
{
    for (unsigned i = 0; i < source->in_flight; i++)
        if (source->pieces[(source->oldest + i) % PIECES_IN_FLIGHT].read)
            return true;
    return !list_empty(&source->queue);
}

bool ucx_reads_progress(ucx_reads_t *reads)
{
    bool progressed = false;
    LIST_FOR_EACH (source, &reads->busy, source_t, busy_link) {
        progressed |= retire_pieces(reads, source);
        while (source->in_flight < PIECES_IN_FLIGHT && !list_empty(&source->queue)) {
            issue_piece(reads, source);
            progressed = true;
        }
        if (!has_reads(source))
            list_remove(&source->busy_link);
    }
    return progressed;
}

static remote_read_t *start(void *self, int rank, struct iovec descriptor, read_target_t target,
                            uint64_t id)
{
    ucx_reads_t *reads = self;
    source_t *source = source_at(reads, rank);
    remote_read_t *read = source ? malloc(sizeof(*read) + descriptor.iov_len) : NULL;
    if (!read)
        return NULL;
    *read = (remote_read_t){.source = source, .id = id, .target = target};
    memcpy(read->descriptor, descriptor.iov_base, descriptor.iov_len);
    begin(read);
    if (list_empty(&source->busy_link))
        list_append(&reads->busy, &source->busy_link);
    return read;
}

static void advance(const ucx_reads_t *reads, source_t *source)
{
    ucp_worker_progress(worker_of(reads)->ucp);
    retire_pieces(reads, source);
}

static void drain(const ucx_reads_t *reads, const remote_read_t *read, double seconds)
{
    double deadline = clock_seconds() + seconds;
    while (read->in_flight > 0 && clock_seconds() < deadline)
        advance(reads, read->source);
}

static void stop(const ucx_reads_t *reads, const remote_read_t *read)
{
    complaints_log_for(reads->channel->job);
    drain(reads, read, DRAIN_SECONDS);
    if (read->in_flight > 0)
        disconnect(read->source);
    drain(reads, read, CLOSE_SECONDS);
    complaints_log_for(NULL);
    if (read->in_flight > 0)
        ucx_services->log(reads->channel->job, TUTTI_LOG_ERROR,
                          "UCX has not ended a read from rank %d, whose endpoint is closed",
                          read->source->rank);
}

static void cancel(void *self, remote_read_t *read)
{
    const ucx_reads_t *reads = self;
    source_t *source = read->source;
    read->is_cancelled = true;
    list_remove(&read->link);
    if (!reads->emulates)
        stop(reads, read);
    for (piece_t *piece = source->pieces; piece < source->pieces + PIECES_IN_FLIGHT; piece++)
        if (piece->read == read)
            piece->read = NULL;
    free(read);
}

/* ---- Opening and closing ---- */

void ucx_reads_open(ucx_reads_t *reads, ucx_channel_t *channel, bool emulates)
{
    *reads = (ucx_reads_t){.channel = channel,
                           .emulates = emulates,
                           .table = {.self = reads,
                                     .min_bytes = SIZE_MAX,
                                     .min_bulk_bytes = SIZE_MAX,
                                     .register_buffer = register_buffer,
                                     .expose = expose,
                                     .conceal = conceal,
                                     .start = start,
                                     .cancel = cancel}};
    list_init(&reads->sources);
    list_init(&reads->busy);
}

void ucx_reads_allow_host_memory(ucx_reads_t *reads, const char *carriers)
{
    reads->table.min_bytes = strstr(carriers, "cma/") ? MIN_BYTES_BY_KERNEL : MIN_BYTES;
    reads->table.min_bulk_bytes = MIN_BYTES;
}

bool ucx_reads_remove_peer(ucx_reads_t *reads, int rank)
{
    source_t *source = rank < reads->rank_count ? reads->by_rank[rank] : NULL;
    if (!source)
        return true;
    if (source->in_flight > 0)
        return false;
    disconnect(source);
    list_remove(&source->link);
    list_remove(&source->busy_link);
    free(source);
    reads->by_rank[rank] = NULL;
    return true;
}

void ucx_reads_close(ucx_reads_t *reads)
{
    LIST_FOR_EACH (source, &reads->sources, source_t, link) {
        disconnect(source);
        double deadline = clock_seconds() + CLOSE_SECONDS;
        while (source->in_flight > 0 && clock_seconds() < deadline)
            advance(reads, source);
        free(source);
    }
    free(reads->by_rank);
}

#include "core/bootstrap/tree.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

/* Fits a packet of any network. Where larger ones are dropped, start-up thus gets as far as the
 * overlay, which finds that out and says so. */
enum { PIECE_BYTES = 1200 };

typedef enum { MESSAGE_PART, MESSAGE_TABLE, MESSAGE_TIME_UP, MESSAGE_FAILED } message_kind_t;

/* `bytes` follow, unless a descriptor comes with it. */
typedef struct {
    int32_t kind, rank;
    uint64_t bytes;
} message_t;

typedef struct {
    int fd;
    bool is_local;
    bool shares_memory, has_spoken;
    rank_name_t name;
} branch_t;

enum { PARENT, FIRST_CHILD };

typedef struct tree {
    branch_t *branches;
    int count;
    gather_t *gather; /* under way, or NULL */
    char *part;       /* room for one of its parts */
} tree_t;

/* ---- Branches ---- */

tutti_status_t tree_create(bootstrap_t *boot)
{
    tree_t *tree = calloc(1, sizeof(*tree));
    branch_t *parent = malloc(sizeof(*parent));
    if (!tree || !parent) {
        free(tree);
        free(parent);
        return error_no_memory();
    }
    *parent = (branch_t){.fd = -1};
    *tree = (tree_t){.branches = parent, .count = FIRST_CHILD};
    boot->tree = tree;
    return TUTTI_OK;
}

static branch_t new_branch(const bootstrap_t *boot, int fd, const char *name)
{
    branch_t branch = {.fd = fd, .is_local = socket_is_local(fd)};
    text_format(branch.name.text, sizeof(branch.name.text), "%s", name);
    if (!socket_watch_peer(fd, boot->context->overlay->silence_limit))
        log_line(&boot->context->settings.logger, TUTTI_LOG_INFO,
                 "the kernel refuses to watch the connection to %s, so only TUTTI_TIMEOUT ends a "
                 "wait for a silent host",
                 name);
    return branch;
}

void tree_set_parent(bootstrap_t *boot, int fd, const char *name)
{
    boot->tree->branches[PARENT] = new_branch(boot, fd, name);
    boot->tree->branches[PARENT].has_spoken = true;
}

void tree_add_child(bootstrap_t *boot, int fd, const char *name, bool is_same_host)
{
    tree_t *tree = boot->tree;
    branch_t *branches = realloc(tree->branches, (size_t)(tree->count + 1) * sizeof(*branches));
    if (!branches) {
        socket_close(&fd);
        bootstrap_note_failure(boot, TUTTI_ERR_NO_MEMORY, "rank %d ran out of memory",
                               boot->context->job.rank);
        return;
    }
    tree->branches = branches;
    branch_t *child = &branches[tree->count++];
    *child = new_branch(boot, fd, name);
    child->shares_memory = is_same_host && child->is_local && socket_peer_is_same_user(fd);
}

static void lose(bootstrap_t *boot, branch_t *branch, int error)
{
    socket_close(&branch->fd);
    if (error == ETIMEDOUT && clock_seconds() >= boot->deadline) {
        bootstrap_note_failure(boot, TUTTI_ERR_TIMEOUT, "start-up timed out while waiting for %s",
                               branch->name.text);
    } else if (error != ECONNRESET && error != ETIMEDOUT && error != EHOSTUNREACH) {
        error_write_system(error, "rank %d cannot exchange addresses with %s",
                           boot->context->job.rank, branch->name.text);
        bootstrap_note_failure(boot, TUTTI_ERR_SYSTEM, "%s", error_last());
    } else if (branch->has_spoken) {
        bootstrap_note_failure(boot, TUTTI_ERR_PEER_LOST, "%s was lost during start-up",
                               branch->name.text);
    }
}

/* ---- Sending ---- */

/* Returns 0 or an errno value. MSG_EOR keeps the kernel from merging the pieces. */
static int send_bytes(const branch_t *branch, const char *data, size_t bytes, double deadline)
{
    if (branch->is_local)
        return socket_send(branch->fd, data, bytes, -1, deadline);
    for (size_t done = 0; done < bytes;) {
        ssize_t sent = send(branch->fd, data + done, min_size(bytes - done, PIECE_BYTES),
                            MSG_NOSIGNAL | MSG_EOR);
        if (sent >= 0)
            done += (size_t)sent;
        else if (errno != EAGAIN && errno != EINTR)
            return errno;
        else if (clock_seconds() >= deadline)
            return ETIMEDOUT;
        else
            poll_until(&(struct pollfd){branch->fd, POLLOUT, 0}, 1, deadline);
    }
    return 0;
}

static int try_send(const branch_t *branch, message_t message, const void *body, double deadline)
{
    int error = send_bytes(branch, (const char *)&message, sizeof(message), deadline);
    return error ? error : send_bytes(branch, body, message.bytes, deadline);
}

/* A peer that has hung up may have said why, so its branch ends only when it has been read. */
static void send_message(bootstrap_t *boot, branch_t *branch, message_t message, const void *body)
{
    int error = branch->fd >= 0 ? try_send(branch, message, body, boot->deadline) : 0;
    if (error && error != EPIPE && error != ECONNRESET)
        lose(boot, branch, error);
}

void tree_destroy(bootstrap_t *boot, tutti_status_t status)
{
    tree_t *tree = boot->tree;
    if (!tree)
        return;
    bootstrap_failure_t failure = bootstrap_describe_failure(boot, status);
    for (branch_t *branch = tree->branches; branch < tree->branches + tree->count; branch++) {
        if (status != TUTTI_OK && branch->fd >= 0)
            try_send(branch, (message_t){MESSAGE_FAILED, .bytes = sizeof(failure)}, &failure, 0);
        socket_close(&branch->fd);
    }
    free(tree->branches);
    free(tree->part);
    free(tree);
    boot->tree = NULL;
}

/* ---- Receiving. These return 0 or an errno value. ---- */

/* The rest of a message is on its way, even if the time is up. */
static int receive_bytes(const bootstrap_t *boot, const branch_t *branch, void *data, size_t bytes,
                         int *fd)
{
    return socket_receive(branch->fd, data, bytes, fd,
                          max_double(boot->deadline, clock_seconds() + REPORT_SECONDS));
}

static void add_part(bootstrap_t *boot, int rank, const void *part)
{
    tree_t *tree = boot->tree;
    gather_t *gather = tree->gather;
    if (!gather->missing) {
        send_message(boot, &tree->branches[PARENT], (message_t){MESSAGE_PART, rank, gather->stride},
                     part);
    } else if (gather->missing[rank]) {
        memcpy(gather->table.data + (size_t)rank * gather->stride, part, gather->stride);
        gather->missing[rank] = false;
        gather->missing_count--;
    } else if (gather->on_duplicate) {
        gather->on_duplicate(boot, rank, part);
    }
}

static int receive_part(bootstrap_t *boot, const branch_t *branch, const message_t *message)
{
    const tree_t *tree = boot->tree;
    if (message->rank < 0 || message->rank >= boot->context->job.size)
        return EPROTO;
    if (!tree->gather) {
        bootstrap_note_failure(boot, TUTTI_ERR_CONFIG,
                               "duplicate rank %d: %s claims it, and another has joined through %s",
                               message->rank, peer_name(boot->context, message->rank).text,
                               branch->name.text);
        return 0;
    }
    if (message->bytes != tree->gather->stride)
        return EPROTO;
    int error = receive_bytes(boot, branch, tree->part, message->bytes, NULL);
    if (!error)
        add_part(boot, message->rank, tree->part);
    return error;
}

/* It takes over `*fd`. */
static int receive_table(bootstrap_t *boot, const branch_t *branch, const message_t *message,
                         int *fd)
{
    gather_t *gather = boot->tree->gather;
    if (branch != &boot->tree->branches[PARENT] || !gather || gather->table.data ||
        message->bytes != gather->stride * (size_t)boot->context->job.size)
        return EPROTO;
    if (*fd >= 0) {
        gather->fd = *fd;
        *fd = -1;
        return shared_table_map(&gather->table, message->bytes, gather->fd) ? 0 : ENOMEM;
    }
    if (!shared_table_create(&gather->table, message->bytes, &gather->fd))
        return ENOMEM;
    return receive_bytes(boot, branch, gather->table.data, message->bytes, NULL);
}

static int receive_failure(bootstrap_t *boot, const branch_t *branch)
{
    bootstrap_failure_t failure;
    int error = receive_bytes(boot, branch, &failure, sizeof(failure), NULL);
    if (!error)
        bootstrap_note_failure(boot, failure.status, "%.*s", (int)sizeof(failure.text) - 1,
                               failure.text);
    return error;
}

static void pass_on_time_up(bootstrap_t *boot)
{
    gather_t *gather = boot->tree->gather;
    if (gather && !gather->is_time_up)
        send_message(boot, &boot->tree->branches[PARENT], (message_t){.kind = MESSAGE_TIME_UP},
                     NULL);
    if (gather)
        gather->is_time_up = true;
}

static int receive_message(bootstrap_t *boot, branch_t *branch)
{
    message_t message;
    int fd;
    int error = receive_bytes(boot, branch, &message, sizeof(message), &fd);
    if (error)
        return error;
    branch->has_spoken = true;
    if (message.kind == MESSAGE_PART)
        error = receive_part(boot, branch, &message);
    else if (message.kind == MESSAGE_TABLE)
        error = receive_table(boot, branch, &message, &fd);
    else if (message.kind == MESSAGE_TIME_UP)
        pass_on_time_up(boot);
    else
        error = message.kind == MESSAGE_FAILED ? receive_failure(boot, branch) : EPROTO;
    socket_close(&fd);
    return error;
}

/* Handshakes may add children meanwhile, which the next call sees. */
tutti_status_t tree_wait(bootstrap_t *boot, double until)
{
    tree_t *tree = boot->tree;
    int count = tree->count;
    struct pollfd *polls = calloc((size_t)count, sizeof(*polls));
    if (!polls)
        return error_no_memory();
    for (int i = 0; i < count; i++)
        polls[i] = (struct pollfd){tree->branches[i].fd, POLLIN, 0};
    tutti_status_t status = bootstrap_poll(boot, polls, count, until);
    for (int i = 0; i < count && !boot->failure; i++) {
        branch_t *branch = &tree->branches[i];
        int error = polls[i].revents && branch->fd >= 0 ? receive_message(boot, branch) : 0;
        if (error)
            lose(boot, branch, error);
    }
    free(polls);
    return status == TUTTI_OK ? bootstrap_check(boot) : status;
}

/* ---- Gathering ---- */

tutti_status_t tree_begin_gather(bootstrap_t *boot, gather_t *gather, const void *mine)
{
    const tutti_job_t *job = &boot->context->job;
    tree_t *tree = boot->tree;
    ASSERT(!tree->gather);
    tree->gather = gather;
    gather->fd = -1;
    if (!(tree->part = malloc(gather->stride)))
        return error_no_memory();
    if (job->rank == 0) {
        size_t size = (size_t)job->size;
        if (!(gather->missing = malloc(size * sizeof(bool))) ||
            !shared_table_create(&gather->table, size * gather->stride,
                                 size > 1 ? &gather->fd : NULL))
            return error_no_memory();
        memset(gather->missing, true, size * sizeof(bool));
        gather->missing_count = job->size;
    }
    add_part(boot, job->rank, mine);
    return TUTTI_OK;
}

static tutti_status_t await_parts(bootstrap_t *boot, const gather_t *gather)
{
    const context_t *context = boot->context;
    tutti_status_t status = TUTTI_OK;
    while (status == TUTTI_OK && gather->missing_count > 0) {
        if (gather->is_time_up)
            return error_set(TUTTI_ERR_TIMEOUT, "start-up timed out");
        if (bootstrap_should_warn(boot)) {
            char ranks[HANDSHAKE_BODY_BYTES] = "";
            text_append_ranks(ranks, sizeof(ranks), gather->missing, context->job.size);
            log_line(&context->settings.logger, TUTTI_LOG_WARN, "start-up is still waiting for %s",
                     ranks);
        }
        if (gather->on_wait)
            gather->on_wait(boot);
        status = tree_wait(boot, boot->deadline);
    }
    return status;
}

tutti_status_t tree_await_table(bootstrap_t *boot)
{
    const gather_t *gather = boot->tree->gather;
    if (boot->context->job.rank == 0)
        return await_parts(boot, gather);
    tutti_status_t status = TUTTI_OK;
    for (bool has_asked = false; status == TUTTI_OK && !gather->table.data;) {
        status = tree_wait(boot, boot->deadline);
        if (status != TUTTI_ERR_TIMEOUT || boot->failure)
            continue;
        if (has_asked)
            return error_set(status, "%s while waiting for %s", error_last(),
                             boot->tree->branches[PARENT].name.text);
        has_asked = true;
        boot->deadline = clock_seconds() + REPORT_SECONDS;
        pass_on_time_up(boot);
        status = TUTTI_OK;
    }
    return status;
}

/* The kernel limits the descriptors that are on their way, and a copy then has to do. */
tutti_status_t tree_pass_table(bootstrap_t *boot, shared_table_t *table)
{
    tree_t *tree = boot->tree;
    gather_t *gather = tree->gather;
    shared_table_seal(&gather->table);
    message_t message = {MESSAGE_TABLE, .bytes = gather->table.bytes};
    for (int i = FIRST_CHILD; i < tree->count; i++) {
        branch_t *child = &tree->branches[i];
        if (!child->shares_memory || gather->fd < 0 ||
            socket_send(child->fd, &message, sizeof(message), gather->fd, boot->deadline) != 0)
            send_message(boot, child, message, gather->table.data);
    }
    tutti_status_t status = bootstrap_check(boot);
    if (status == TUTTI_OK) {
        *table = gather->table;
        gather->table = (shared_table_t){0};
    }
    return status;
}

void tree_end_gather(bootstrap_t *boot, gather_t *gather)
{
    shared_table_free(&gather->table);
    socket_close(&gather->fd);
    free(gather->missing);
    if (!boot->tree)
        return;
    free(boot->tree->part);
    boot->tree->part = NULL;
    boot->tree->gather = NULL;
}

static tutti_status_t blame_first_missing(const bootstrap_t *boot, const gather_t *gather,
                                          tutti_status_t status)
{
    for (int rank = 0; gather->missing_count > 0 && rank < boot->context->job.size; rank++)
        if (gather->missing[rank])
            return bootstrap_blame(boot, status, rank);
    return status;
}

static tutti_status_t gather_table(bootstrap_t *boot, const void *part, size_t stride,
                                   shared_table_t *table)
{
    gather_t gather = {.stride = stride};
    tutti_status_t status = tree_begin_gather(boot, &gather, part);
    if (status == TUTTI_OK)
        status = tree_await_table(boot);
    status = status == TUTTI_OK ? tree_pass_table(boot, table)
                                : blame_first_missing(boot, &gather, status);
    tree_end_gather(boot, &gather);
    return status;
}

tutti_status_t tree_allgather(bootstrap_t *boot, const void *mine, size_t bytes,
                              shared_table_t *table)
{
    *table = (shared_table_t){0};
    tutti_status_t status = bootstrap_maxima(boot, &(uint64_t){0}, 1); /* as a barrier */
    return status == TUTTI_OK ? gather_table(boot, mine, bytes, table) : status;
}

tutti_status_t tree_share_table(bootstrap_t *boot, const void *mine, size_t bytes,
                                shared_table_t *table, size_t *stride)
{
    *table = (shared_table_t){0};
    uint64_t most = bytes;
    tutti_status_t status = bootstrap_maxima(boot, &most, 1);
    *stride = round_up(most + 1, 8);
    if (status != TUTTI_OK)
        return status;
    if (most == 0) { /* pages of zeros that are never written take no memory */
        size_t size = (size_t)boot->context->job.size;
        return shared_table_create(table, size * *stride, NULL) ? TUTTI_OK : error_no_memory();
    }
    char *part = calloc(1, *stride);
    if (!part)
        return error_no_memory();
    if (bytes)
        memcpy(part, mine, bytes);
    status = gather_table(boot, part, *stride, table);
    free(part);
    return status;
}

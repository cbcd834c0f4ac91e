/* Communicators, and their proxy threads, which deliver each message as a file. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"
#include "utils/text.h"

typedef struct {
    list_t link;
    int peer;
    size_t bytes; /* of the label and the data */
    label_t label;
    char data[];
} message_t;

typedef struct {
    char text[NCCL_UNIQUE_ID_BYTES + 48];
} path_t;

static _Atomic(ncclComm_t) newest;

void misuse(const char *what)
{
    fprintf(stderr, "stand-in NCCL: %s\n", what);
    _exit(1);
}

void check_usable(ncclComm_t comm)
{
    if (!comm || comm->is_freed)
        misuse("a communicator is used after its end");
}

/* ---- Messages ---- */

static path_t path_of(ncclComm_t comm, int from, int to)
{
    path_t path;
    text_format(path.text, sizeof(path.text), "%s-%d-%d", comm->id.internal, from, to);
    return path;
}

static bool is_gone(ncclComm_t comm, int peer)
{
    return comm->segment->has_closed[peer] ||
           (kill(comm->segment->pids[peer], 0) && errno == ESRCH);
}

void proxy_send(ncclComm_t comm, int peer, const label_t *label, const void *data, size_t bytes)
{
    message_t *message = malloc(sizeof(*message) + bytes);
    if (!message)
        misuse("out of memory");
    *message = (message_t){.peer = peer, .bytes = sizeof(*label) + bytes, .label = *label};
    memcpy(message->data, data, bytes);
    comm->outbox_bytes += message->bytes;
    pthread_mutex_lock(&comm->outbox_lock);
    list_append(&comm->outbox, &message->link);
    pthread_mutex_unlock(&comm->outbox_lock);
}

static void remove_message(ncclComm_t comm, message_t *message)
{
    comm->outbox_bytes -= message->bytes;
    list_remove(&message->link);
    free(message);
}

/* A channel has at most one receive posted, so only its oldest message can go. */
static bool deliver_some(ncclComm_t comm)
{
    bool is_passed[MAX_RANKS] = {false};
    bool progressed = false;
    pthread_mutex_lock(&comm->outbox_lock);
    LIST_FOR_EACH (message, &comm->outbox, message_t, link) {
        channel_t *channel = &comm->segment->channels[comm->rank][message->peer];
        bool is_oldest = !is_passed[message->peer];
        is_passed[message->peer] = true;
        if (is_oldest && channel->posted > channel->delivered) {
            FILE *file = fopen(path_of(comm, comm->rank, message->peer).text, "we");
            if (!file || fwrite(&message->label, message->bytes, 1, file) != 1 || fclose(file))
                misuse("a message cannot be written");
            channel->delivered++;
        } else if (is_oldest && is_gone(comm, message->peer)) {
            comm->error = ncclRemoteError;
        } else {
            continue;
        }
        remove_message(comm, message);
        progressed = true;
    }
    pthread_mutex_unlock(&comm->outbox_lock);
    return progressed;
}

static void *run_proxy(void *arg)
{
    ncclComm_t comm = arg;
    while (!comm->is_aborted && !(comm->is_finalized && comm->outbox_bytes == 0))
        if (!deliver_some(comm))
            usleep(comm->outbox_bytes || comm->launched != comm->ended ? 100 : 1000);
    return NULL;
}

void *proxy_receive(ncclComm_t comm, int peer, const label_t *label, size_t bytes)
{
    channel_t *channel = &comm->segment->channels[peer][comm->rank];
    unsigned posted = ++channel->posted;
    AWAIT(channel->delivered == posted || comm->is_aborted || is_gone(comm, peer));
    if (channel->delivered == posted) {
        path_t path = path_of(comm, peer, comm->rank);
        FILE *file = fopen(path.text, "re");
        void *data = malloc(bytes + 1);
        label_t theirs;
        if (!file || !data || fread(&theirs, sizeof(theirs), 1, file) != 1)
            misuse("a message cannot be read");
        bool matches =
            !memcmp(label, &theirs, sizeof(theirs)) && fread(data, 1, bytes, file) == bytes;
        fclose(file);
        unlink(path.text);
        if (matches)
            return data;
        free(data);
    } else if (!comm->is_aborted) {
        comm->error = ncclRemoteError;
    }
    AWAIT(comm->is_aborted);
    return NULL;
}

/* ---- NCCL's interface ---- */

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION(2, 30, 0);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "remote process exited" : "unhandled system error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    const char *folder = getenv("TMPDIR");
    *uniqueId = (ncclUniqueId){{0}};
    text_format(uniqueId->internal, sizeof(*uniqueId), "%s/nccl-XXXXXX", folder ? folder : "/tmp");
    int fd = mkostemp(uniqueId->internal, O_CLOEXEC);
    bool made = fd >= 0 && ftruncate(fd, sizeof(segment_t)) == 0;
    close(fd);
    return made ? ncclSuccess : ncclSystemError;
}

static segment_t *map_segment(const ncclUniqueId *id)
{
    int fd = open(id->internal, O_RDWR | O_CLOEXEC);
    void *segment = mmap(NULL, sizeof(segment_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (segment == MAP_FAILED)
        misuse("the id is not from ncclGetUniqueId");
    close(fd);
    return segment;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *result, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    const char *fails = getenv("STAND_IN_NCCL_FAILS");
    if (config->blocking != 1 || nranks > MAX_RANKS || rank >= nranks)
        misuse("only small blocking communicators are known here");
    if (fails && strcmp(fails, "init") == 0)
        return ncclSystemError;
    ncclComm_t comm = *result = malloc(sizeof(*comm));
    if (!comm)
        return ncclSystemError;
    *comm = (struct ncclComm){.id = commId,
                              .segment = map_segment(&commId),
                              .rank = rank,
                              .size = nranks,
                              .is_in_call = true,
                              .running = PTHREAD_MUTEX_INITIALIZER,
                              .outbox_lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&comm->outbox);
    comm->older = atomic_exchange(&newest, comm);
    if (atomic_exchange(&comm->segment->pids[rank], getpid()))
        misuse("two ranks of a communicator have one number");
    if (cudaMalloc(&comm->on_device, 1) != cudaSuccess ||
        pthread_create(&comm->proxy, NULL, run_proxy, comm) != 0)
        misuse("a communicator cannot be made");
    comm->segment->joined++;
    AWAIT(comm->segment->joined == nranks);
    comm->is_in_call = false;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    check_usable(comm);
    *asyncError = comm->error;
    return ncclSuccess;
}

static void await_own_work(ncclComm_t comm)
{
    AWAIT(comm->ended == comm->launched && comm->graphs == 0);
    if (comm->is_in_call)
        misuse("a communicator is freed under a call");
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    check_usable(comm);
    await_own_work(comm);
    if (atomic_exchange(&comm->is_finalized, true))
        misuse("a communicator is finalized twice");
    return ncclSuccess;
}

static ncclResult_t free_communicator(ncclComm_t comm)
{
    comm->is_freed = true;
    pthread_join(comm->proxy, NULL);
    LIST_FOR_EACH (message, &comm->outbox, message_t, link)
        remove_message(comm, message);
    comm->segment->has_closed[comm->rank] = true;
    munmap(comm->segment, sizeof(segment_t));
    return cudaFree(comm->on_device) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    check_usable(comm);
    if (!comm->is_finalized)
        ncclCommFinalize(comm);
    return free_communicator(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    check_usable(comm);
    if (atomic_exchange(&comm->is_aborted, true))
        misuse("a communicator is aborted twice");
    await_own_work(comm);
    return free_communicator(comm);
}

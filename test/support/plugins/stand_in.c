/* A team library that brings only a memory and an executor, in the place of CUDA's. It is stricter
 * than a GPU, so that mistakes show on any machine:
 * - The host cannot touch its addresses. The bytes are in a second mapping.
 * - Work is done only when a later event of its stream has been queried a few times.
 * - Work beyond an allocation, and freeing memory that has work pending, abort the process. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tutti_team_lib.h>
#include <unistd.h>

#include "utils/compression.h"
#include "utils/list.h"

enum { QUERIES_UNTIL_DONE = 3, MAX_OPERANDS = 64 };

/* `mapped` bytes without access from `address` on, and then as many that hold the contents. */
typedef struct {
    list_t link;
    char *address;
    size_t bytes, mapped;
} allocation_t;

/* A reduction, or without an op a copy of `count` bytes. Its operands are host addresses: the
 * outputs, and then the sources. */
typedef struct {
    list_t link;
    void *stream;
    uint64_t number;
    tutti_local_reduce_t reduce;
    void *operands[MAX_OPERANDS];
    tutti_scale_t scales[MAX_OPERANDS];
} work_t;

typedef struct {
    void *stream;
    uint64_t last_work;
    int queries;
} event_t;

static const tutti_services_t *core;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list_t allocations = {&allocations, &allocations};
static list_t pending = {&pending, &pending};
static uint64_t submitted;
static _Thread_local int times_entered;

static void require(bool condition, const char *complaint)
{
    if (condition)
        return;
    fprintf(stderr, "stand-in device: %s\n", complaint);
    abort();
}

/* ---- Memory ---- */

static allocation_t *allocation_of(const void *address)
{
    LIST_FOR_EACH (allocation, &allocations, allocation_t, link)
        if ((uintptr_t)address - (uintptr_t)allocation->address < allocation->mapped)
            return allocation;
    return NULL;
}

/* NULL for host memory. */
static void *contents_of(const void *address, size_t bytes)
{
    pthread_mutex_lock(&lock);
    const allocation_t *allocation = allocation_of(address);
    char *contents = NULL;
    if (allocation) {
        size_t offset = (size_t)((const char *)address - allocation->address);
        require(offset + bytes <= allocation->bytes, "work goes beyond an allocation");
        contents = allocation->address + allocation->mapped + offset;
    }
    pthread_mutex_unlock(&lock);
    return contents;
}

static bool detect(const void *address)
{
    pthread_mutex_lock(&lock);
    bool found = allocation_of(address) != NULL;
    pthread_mutex_unlock(&lock);
    return found;
}

static const char *allocate(size_t bytes, void **buffer)
{
    size_t mapped = round_up(bytes + 1, (size_t)sysconf(_SC_PAGESIZE));
    char *address = mmap(NULL, 2 * mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED)
        return "the stand-in device is full";
    allocation_t *allocation = malloc(sizeof(*allocation));
    require(allocation && mprotect(address + mapped, mapped, PROT_READ | PROT_WRITE) == 0,
            "out of memory");
    *allocation = (allocation_t){.address = address, .bytes = bytes, .mapped = mapped};
    pthread_mutex_lock(&lock);
    list_append(&allocations, &allocation->link);
    pthread_mutex_unlock(&lock);
    *buffer = address;
    return NULL;
}

static bool has_work_pending(const allocation_t *allocation)
{
    uintptr_t contents = (uintptr_t)allocation->address + allocation->mapped;
    LIST_FOR_EACH (work, &pending, work_t, link)
        for (int i = 0; i < work->reduce.output_count + work->reduce.source_count; i++)
            if ((uintptr_t)work->operands[i] - contents < allocation->mapped)
                return true;
    return false;
}

static bool release(void *buffer, const uint32_t *users)
{
    (void)users;
    pthread_mutex_lock(&lock);
    allocation_t *allocation = allocation_of(buffer);
    bool found = allocation && allocation->address == buffer;
    if (found) {
        require(!has_work_pending(allocation), "memory is freed under pending work");
        list_remove(&allocation->link);
        munmap(buffer, 2 * allocation->mapped);
        free(allocation);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static void release_scratch(void *buffer)
{
    require(release(buffer, NULL), "what is released was not allocated");
}

static const char *allocate_pinned(size_t bytes, void **buffer)
{
    return (*buffer = malloc(bytes)) ? NULL : "out of memory";
}

static bool share(const void *address, size_t bytes, tutti_handle_t *handle)
{
    (void)address, (void)bytes, (void)handle;
    return false;
}

/* ---- The executor ---- */

static work_t *new_work(const tutti_local_reduce_t *reduce, void *stream)
{
    work_t *work = malloc(sizeof(*work));
    require(work != NULL, "out of memory");
    require(reduce->output_count + reduce->source_count <= MAX_OPERANDS, "too many operands");
    work->stream = stream;
    work->reduce = *reduce;
    work->reduce.outputs = work->operands;
    work->reduce.sources = (const void *const *)work->operands + reduce->output_count;
    work->reduce.scales = work->scales;
    return work;
}

static void submit(work_t *work)
{
    pthread_mutex_lock(&lock);
    work->number = ++submitted;
    list_append(&pending, &work->link);
    pthread_mutex_unlock(&lock);
}

static const char *copy(void *to, const void *from, size_t bytes, void *stream)
{
    void *to_contents = contents_of(to, bytes);
    void *from_contents = contents_of(from, bytes);
    if (!to_contents && !from_contents)
        return "neither side of a copy is on the stand-in device";
    work_t *work = new_work(
        &(tutti_local_reduce_t){.source_count = 1, .output_count = 1, .count = bytes}, stream);
    work->operands[0] = to_contents ? to_contents : to;
    work->operands[1] = from_contents ? from_contents : (void *)from;
    submit(work);
    return NULL;
}

static const char *reduce(const tutti_local_reduce_t *given, void *stream)
{
    if (times_entered == 0)
        return "the stand-in device is not current";
    work_t *work = new_work(given, stream);
    for (int i = 0; i < given->output_count + given->source_count; i++) {
        int source = i - given->output_count;
        bool has_accumulators = source < 0 ? given->to_accumulators : given->from_accumulators;
        size_t least_bytes = given->compression && has_accumulators
                                 ? compressed_bytes(given->compression, given->count)
                                 : given->count;
        work->operands[i] =
            contents_of(source < 0 ? given->outputs[i] : given->sources[source], least_bytes);
        require(work->operands[i] != NULL, "an operand is not on the device");
    }
    if (given->op == TUTTI_SCALED_SUM && !given->from_accumulators)
        memcpy(work->scales, given->scales, (size_t)given->source_count * sizeof(tutti_scale_t));
    submit(work);
    return NULL;
}

static const char *record(void *stream, void **event)
{
    if (!*event && !(*event = malloc(sizeof(event_t))))
        return "out of memory";
    pthread_mutex_lock(&lock);
    *(event_t *)*event = (event_t){.stream = stream, .last_work = submitted};
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void work_until(const event_t *event)
{
    const tutti_executor_ops_t *host = core->executor(TUTTI_MEMORY_HOST);
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (work, &pending, work_t, link) {
        if (work->stream != event->stream || work->number > event->last_work)
            continue;
        if (work->reduce.op)
            host->reduce(&work->reduce, NULL);
        else
            host->copy(work->operands[0], work->operands[1], work->reduce.count, NULL);
        list_remove(&work->link);
        free(work);
    }
    pthread_mutex_unlock(&lock);
}

static const char *query(void *opaque, bool *reached)
{
    event_t *event = opaque;
    *reached = ++event->queries >= QUERIES_UNTIL_DONE;
    if (*reached)
        work_until(event);
    return NULL;
}

static const char *enter(const void *address, int *device)
{
    if (*device < 0 && !detect(address))
        return "the buffer is not on the stand-in device";
    *device = 0;
    times_entered++;
    return NULL;
}

static void leave(void)
{
    require(times_entered-- > 0, "it is left without having been entered");
}

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    core = services;
    return true;
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "stand_in",
    .summary = "a device for tests, in the place of a GPU",
    .cuda_memory = &(const tutti_memory_ops_t){.detect = detect,
                                               .allocate = allocate,
                                               .release = release,
                                               .share = share,
                                               .allocate_pinned = allocate_pinned,
                                               .release_pinned = free,
                                               .allocate_scratch = allocate,
                                               .release_scratch = release_scratch},
    .cuda_executor = &(const tutti_executor_ops_t){.copy = copy,
                                                   .reduce = reduce,
                                                   .record = record,
                                                   .query = query,
                                                   .destroy_event = free,
                                                   .enter = enter,
                                                   .leave = leave},
    .load = load,
};

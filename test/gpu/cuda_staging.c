/* CUDA buffers that peers cannot or must not use as they are, and the exchange between pairs. */
#include <dlfcn.h>

#include "gpu.h"

/* What the library stages of a buffer at a time. */
#define ROUND_BYTES (ON_STAND_IN ? 512 * KIB : 256 * MIB)

/* From that rank to the other of two. Its tag keeps it from the launchers. */
static tutti_status_t pass(void *buffer, size_t bytes, int from, const tutti_call_t *how)
{
    enum { TAG = 7 };
    return me.rank == from ? tutti_send(me.world, buffer, bytes, TUTTI_UINT8, !from, TAG, how)
                           : tutti_recv(me.world, buffer, bytes, TUTTI_UINT8, from, TAG, how);
}

/* ---- Pairs ---- */

static void try_pairs(void)
{
    const tutti_collective_t pairwise[] = {TUTTI_ALLTOALLV, TUTTI_GATHERV, TUTTI_SCATTERV};
    for (uint64_t seed = 0; seed < 90; seed++) {
        spec_t spec = model_random(seed, me.size, MIB);
        bool mixed = seed % 2;
        spec.collective = pairwise[seed % COUNT_OF(pairwise)];
        spec.on_gpu = !mixed || hash_mix(seed, (uint64_t)me.rank) % 2;
        spec.flags = !mixed && hash_mix(seed, (uint64_t)me.rank) % 2 ? TUTTI_ENQUEUE : 0;
        OK(model_try(me.world, &spec));
    }
}

TEST(each_pair_settles_its_own_transfer, .ranks = {3}, .hosts = {"010"}, .on = SHM | TCP,
     .skip = needs_gpu, .seconds = 200)
{
    use_gpu();
    try_pairs();
}

static const char *needs_cuda_in_ucx(void)
{
    Dl_info found;
    void *ucs = dlopen("libucs.so.0", RTLD_LAZY);
    if (needs_gpu() || !ucs || !dladdr(dlsym(ucs, "ucs_status_string"), &found))
        return needs_gpu() ? needs_gpu() : "there is no UCX";
    int folder = (int)(strrchr(found.dli_fname, '/') - found.dli_fname);
    return access(text("%.*s/ucx/libuct_cuda.so.0", folder, found.dli_fname), F_OK) == 0
               ? NULL
               : "this UCX has no CUDA support";
}

TEST(a_network_that_reaches_cuda_memory_gets_messages_directly, .hosts = {"010", "012"}, .on = TCP,
     .joins_itself = true, .skip = needs_cuda_in_ucx, .seconds = 200)
{
    setenv("TUTTI_CUDA_DIRECT", "always", true);
    use_gpu();
    OK(join("TUNE=cuda/staged", &me.world));
    try_pairs();
    /* The blocks are longer than a piece between three ranks. */
    const tutti_collective_t moving[] = {TUTTI_ALLGATHER, TUTTI_ALLTOALL, TUTTI_SCATTER};
    for (size_t i = 0; i < COUNT_OF(moving); i++)
        OK(model_try(me.world,
                     &(spec_t){moving[i], TUTTI_UINT8, .count = ROUND_BYTES / 3 + 1001,
                               .placement = IN_PLACE, .supply = FROM_EITHER, .on_gpu = true,
                               .flags = i % 2 ? TUTTI_ENQUEUE : 0, .seed = i}));
    if (strstr(own_stderr(), "pass through the host"))
        FAIL("%s", own_stderr());
}

TEST(a_peer_that_dies_during_a_direct_transfer_is_reported, .ranks = {2}, .on = TCP,
     .settings = "CUDA_DIRECT=always", .skip = needs_cuda_in_ucx)
{
    use_gpu();
    void *buffer = allocate_on_gpu(256 * MIB, true);
    tutti_request_t *request;
    OK(pass(buffer, 100, 1, NULL));
    OK(pass(buffer, 256 * MIB, 1, TUTTI_CALL(.request = &request)));
    if (me.rank == 1 && tutti_wait_for(request, 0.02) == TUTTI_IN_PROGRESS)
        die(SIGKILL);
    FAILS(tutti_wait(request), TUTTI_ERR_PEER_LOST, name_of(1));
    OK(tutti_request_free(request));
}

/* The send counts as started once the library has offered its bytes. */
static void await_start(tutti_request_t *request)
{
    char path[256];
    text_format(path, sizeof(path), "%s/dump", me.folder);
    do {
        CHECK(tutti_wait_for(request, 0.01) == TUTTI_IN_PROGRESS);
        OK(tutti_dump(me.world, path));
    } while (!strstr(read_text(path), "\"state\": \"started\""));
}

/* A change to the sender's buffer shows whether the receiver reads that, or a copy. */
TEST(with_a_gpu_each_a_peer_reads_only_the_librarys_memory, .ranks = {2}, .on = SHM | THREADS,
     .joins_itself = true, .skip = needs_gpu)
{
    enum { BYTES = 100000 };
    cudaStream_t stream = use_gpu();
    OK(join(text("GPU_ID=%d", me.rank), &me.world));
    void *buffers[2] = {allocate_on_gpu(BYTES, true)};
    OK(tutti_alloc(me.world, BYTES, TUTTI_MEMORY_CUDA, &buffers[1]));
    for (int from_tutti = 0; from_tutti < 2; from_tutti++) {
        void *buffer = buffers[from_tutti];
        tutti_request_t *request = NULL;
        if (me.rank == 0) {
            CUDA(cudaMemsetAsync(buffer, 1, BYTES, stream));
            OK(pass(buffer, BYTES, 0, TUTTI_CALL(.request = &request, .stream = stream)));
            await_start(request);
            CUDA(cudaMemsetAsync(buffer, 2, BYTES, stream));
            synchronise();
        }
        meet();
        OK(request ? tutti_wait(request) : pass(buffer, BYTES, 0, NULL));
        OK(tutti_request_free(request));
        expect_bytes(buffer, BYTES, me.rank == 0 || from_tutti ? 2 : 1);
    }
    meet();
    OK(tutti_free(buffers[1]));
}

/* ---- Calls of several rounds ---- */

TEST(memory_that_cannot_be_shared_is_staged, .ranks = {3}, .skip = needs_gpu)
{
    const size_t bytes = ROUND_BYTES / 2 * 3 + 5;
    void *buffer;
    CUDA(me.rank == 2 ? cudaMalloc(&buffer, bytes) : cudaMallocAsync(&buffer, bytes, NULL));
    CUDA(cudaMemsetAsync(buffer, me.rank + 1, bytes, NULL));
    OK(tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM, NULL));
    expect_bytes(buffer, bytes, 6);
    CUDA(cudaFree(buffer));
}

/* Stripes whose width divides no round, so that a piece in the wrong place shows. */
#define STRIPE_BYTES (ROUND_BYTES / 37 + 1)
enum { STRIPE_VALUES = 47 };

static void paint(char *buffer, size_t bytes, int plus, bool on_host)
{
    for (size_t at = 0; at < bytes; at += STRIPE_BYTES) {
        int value = (int)(at / STRIPE_BYTES % STRIPE_VALUES) + plus;
        size_t length = min_size(STRIPE_BYTES, bytes - at);
        if (on_host)
            memset(buffer + at, value, length);
        else
            CUDA(cudaMemsetAsync(buffer + at, value, length, model_gpu.stream));
    }
    synchronise();
}

/* Looks at both ends of each stripe. */
static void expect_stripes(const char *buffer, size_t bytes, int times, int plus)
{
    for (size_t at = 0; at < bytes; at += STRIPE_BYTES) {
        int value = (int)(at / STRIPE_BYTES % STRIPE_VALUES) * times + plus;
        size_t length = min_size(STRIPE_BYTES, bytes - at);
        expect_bytes(buffer + at, 1, value);
        expect_bytes(buffer + at + length - 1, 1, value);
    }
}

static size_t spare_on_gpu(void)
{
    size_t spare;
    synchronise();
    meet();
    CUDA(cudaMemGetInfo(&spare, &(size_t){0}));
    meet();
    return spare;
}

static const tutti_call_t *enqueued_if(bool enqueues, tutti_call_t *how)
{
    *how = *TUTTI_CALL(.flags = enqueues ? TUTTI_ENQUEUE : 0, .stream = model_gpu.stream);
    return how;
}

/* Each rank in turn enqueues while the other blocks. Only rank 1 has anything to stage. */
TEST(a_large_call_takes_bounded_scratch, .ranks = {2}, .skip = needs_gpu)
{
    const size_t bytes = 16 * ROUND_BYTES;
    const size_t bound = ROUND_BYTES + (ON_STAND_IN ? 4 : 64) * MIB; /* with the small blocks */
    tutti_call_t how;
    use_gpu();
    char *buffer = allocate_on_gpu(bytes, me.rank == 0);
    OK(tutti_allreduce(me.world, buffer, buffer, 100, TUTTI_UINT8, TUTTI_SUM, ENQUEUE()));
    size_t spare = spare_on_gpu();
    for (int enqueuer = 0; enqueuer < 2; enqueuer++) {
        paint(buffer, bytes, me.rank, false);
        OK(tutti_allreduce(me.world, buffer, buffer, bytes, TUTTI_UINT8, TUTTI_SUM,
                           enqueued_if(me.rank == enqueuer, &how)));
        CHECK(spare_on_gpu() + bound >= spare);
        expect_stripes(buffer, bytes, 2, 1);
    }
    spare = spare_on_gpu();
    for (int enqueuer = 0; enqueuer < 2; enqueuer++) {
        paint(buffer, bytes, 10 * me.rank + enqueuer, false);
        OK(pass(buffer, bytes, 1, enqueued_if(me.rank == enqueuer, &how)));
        CHECK(spare_on_gpu() + bound >= spare);
        expect_stripes(buffer, bytes, 1, 10 + enqueuer);
    }
}

static void *allocate_unshareable_on_rank_1(size_t bytes, bool shareable)
{
    return allocate_on_gpu(bytes, shareable && me.rank != 1);
}

/* The seed gives the v-variants blocks of different lengths, of which one takes two rounds. */
TEST(calls_of_several_rounds_are_right, .ranks = {2}, .skip = needs_gpu)
{
    const size_t half = ROUND_BYTES / 2 / sizeof(int32_t);
    const spec_t specs[] = {
        {TUTTI_SCAN, .count = 2 * half + 1001, .placement = IN_PLACE},
        {TUTTI_ALLTOALL, .count = half + 1001, .placement = IN_PLACE},
        {TUTTI_REDUCE_SCATTERV, .count = half / 4 * 5, .placement = AT_THE_FRONT, .seed = 32},
        {TUTTI_ALLGATHERV, .count = half / 4 * 5, .placement = IN_PLACE, .seed = 32},
        {TUTTI_ALLTOALLV, .count = half + 1001, .placement = IN_PLACE, .seed = 32}};
    use_gpu();
    model_gpu.allocate = allocate_unshareable_on_rank_1;
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        spec_t spec = specs[i];
        spec.type = TUTTI_INT32;
        spec.op = TUTTI_SUM;
        spec.on_gpu = true;
        spec.flags = (i + (size_t)me.rank) % 2 ? TUTTI_ENQUEUE : 0;
        OK(model_try(me.world, &spec));
    }
}

/* All have one tag. The first two are in pieces at the same time, and the others meet host memory.
 */
TEST(long_messages_keep_their_pieces_apart, .ranks = {2}, .skip = needs_gpu)
{
    enum { MESSAGES = 4 };
    const size_t bytes = ROUND_BYTES / 16 * 17;
    char *buffers[MESSAGES];
    tutti_request_t *requests[MESSAGES];
    use_gpu();
    int on_host = 2 + me.rank;
    for (int i = 0; i < MESSAGES; i++) {
        buffers[i] = i == on_host ? must_malloc(bytes) : allocate_on_gpu(bytes, i == 1);
        if (me.rank == 0)
            paint(buffers[i], bytes, i, i == on_host);
    }
    synchronise();
    for (int i = 0; i < MESSAGES; i++)
        OK(pass(buffers[i], bytes, 0, TUTTI_CALL(.request = &requests[i])));
    for (int i = 0; i < MESSAGES; i++) {
        finish(requests[i]);
        expect_stripes(buffers[i], bytes, 1, i);
    }
    free(buffers[on_host]);
}

/* Each rank's receive stands behind its send on the stream. */
TEST(a_batch_of_long_staged_messages_cannot_deadlock, .ranks = {2}, .skip = needs_gpu)
{
    const size_t bytes = ROUND_BYTES / 16 * 17;
    tutti_request_t *requests[2];
    use_gpu();
    char *buffers[] = {allocate_on_gpu(bytes, false), allocate_on_gpu(bytes, false)};
    paint(buffers[me.rank], bytes, me.rank, false);
    for (int from = 0; from < 2; from++)
        OK(pass(buffers[from], bytes, from,
                TUTTI_CALL(.flags = TUTTI_PERSISTENT, .request = &requests[from])));
    OK(tutti_start(requests, 2, ENQUEUE()));
    for (int from = 0; from < 2; from++) {
        finish(requests[from]);
        expect_stripes(buffers[from], bytes, 1, from);
    }
}

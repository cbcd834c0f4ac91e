/* Runs a block of a kernel, whose threads are fibers of the calling thread. A fiber runs until it
 * meets a barrier, pauses or returns, so the lanes of a warp are in step only at barriers. Fibers
 * are made once, by makecontext, and switched by long jumps, which need no system call. */
#undef _FORTIFY_SOURCE /* whose _longjmp refuses to change stacks */

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "internal.h"

/* AddressSanitizer takes a jump that it sees for the unwinding of one stack. It does not see the
 * compiler's own, which clang has for few processors. */
#define UNSANITIZED __attribute__((noinline, no_sanitize_address))
#if defined(__clang__) && !defined(__x86_64__)
#define SAVE(place) _setjmp(place)
#define JUMP(place) _longjmp(place, 1)
#else
#define SAVE(place) __builtin_setjmp((void **)(place))
#define JUMP(place) __builtin_longjmp((void **)(place), 1)
#endif

#define STACK_BYTES (65 * KIB) /* odd, so that the stacks' tops fall into different cache sets */

typedef enum { RETURNED, READY, PAUSED, AT_WARP_BARRIER, AT_BLOCK_BARRIER } state_t;

typedef struct {
    jmp_buf place;
    bool exists;
    state_t state;
    uint32_t mask;
    unsigned from_lane;
    uint64_t value;
    stand_in_warp_t met;
} fiber_t;

typedef struct {
    jmp_buf scheduler;
    const stand_in_kernel_t *kernel;
    const void *arguments;
    unsigned votes; /* at the last barrier */
    fiber_t fibers[MAX_BLOCK_THREADS];
    char stacks[MAX_BLOCK_THREADS][STACK_BYTES];
} block_t;

__thread stand_in_place_t stand_in_place;
static _Thread_local block_t *block __attribute__((tls_model("initial-exec")));

/* ---- In a fiber ---- */

static fiber_t *own_fiber(void)
{
    return &block->fibers[stand_in_place.thread.x];
}

UNSANITIZED static _Noreturn void jump(jmp_buf place)
{
    JUMP(place);
}

UNSANITIZED static void suspend(state_t state)
{
    own_fiber()->state = state;
    if (!SAVE(own_fiber()->place))
        jump(block->scheduler);
}

static void run_fiber(void)
{
    for (;;) {
        block->kernel->call(block->kernel->function, block->arguments);
        suspend(RETURNED);
    }
}

void stand_in_pause(void)
{
    suspend(PAUSED);
}

stand_in_warp_t stand_in_meet_warp(uint32_t mask, uint64_t value, unsigned from_lane)
{
    fiber_t *fiber = own_fiber();
    if (!(mask >> stand_in_place.thread.x % WARP_LANES & 1))
        fatal("thread %u is not in its own mask %#x", stand_in_place.thread.x, mask);
    fiber->mask = mask;
    fiber->value = value;
    fiber->from_lane = from_lane % WARP_LANES;
    suspend(AT_WARP_BARRIER);
    return fiber->met;
}

unsigned stand_in_meet_block(bool vote)
{
    own_fiber()->value = vote;
    suspend(AT_BLOCK_BARRIER);
    return block->votes;
}

/* ---- The scheduler ---- */

UNSANITIZED static void create_fiber(unsigned thread)
{
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = block->stacks[thread], .ss_size = STACK_BYTES};
    context.uc_link = NULL;
    makecontext(&context, run_fiber, 0);
    block->fibers[thread].exists = true;
    setcontext(&context);
}

UNSANITIZED static void resume(unsigned thread)
{
    stand_in_place.thread.x = thread;
    if (SAVE(block->scheduler))
        return;
    if (own_fiber()->exists)
        jump(own_fiber()->place);
    create_fiber(stand_in_place.thread.x);
}

/* Returns whether all lanes of the mask had arrived. */
static bool release_lanes(fiber_t *lanes, unsigned count, uint32_t mask)
{
    stand_in_warp_t met = {0};
    uint32_t present = 0;
    for (unsigned lane = 0; lane < count; lane++) {
        if (!(mask >> lane & 1) || lanes[lane].state == RETURNED)
            continue;
        if (lanes[lane].state != AT_WARP_BARRIER || lanes[lane].mask != mask)
            return false;
        present |= 1U << lane;
        met.ballot |= (uint32_t)(lanes[lane].value != 0) << lane;
    }
    for (unsigned lane = 0; lane < count; lane++) {
        if (!(present >> lane & 1))
            continue;
        unsigned from = lanes[lane].from_lane;
        met.value = present >> from & 1 ? lanes[from].value : UINT64_MAX / 0xff * JUNK;
        lanes[lane].met = met;
        lanes[lane].state = READY;
    }
    return true;
}

static bool release_warps(unsigned threads)
{
    bool released = false;
    for (unsigned first = 0; first < threads; first += WARP_LANES) {
        fiber_t *lanes = &block->fibers[first];
        unsigned count = (unsigned)min_size(threads - first, WARP_LANES);
        uint32_t tried = 0;
        for (fiber_t *lane = lanes; lane < lanes + count; lane++)
            if (lane->state == AT_WARP_BARRIER && lane->mask != tried) {
                tried = lane->mask;
                released |= release_lanes(lanes, count, tried);
            }
    }
    return released;
}

/* Makes all fibers in that state ready, and returns how many they are. */
static unsigned wake(unsigned threads, state_t state)
{
    unsigned count = 0;
    for (fiber_t *fiber = block->fibers; fiber < block->fibers + threads; fiber++)
        if (fiber->state == state) {
            fiber->state = READY;
            count++;
        }
    return count;
}

static bool release_block(unsigned threads)
{
    unsigned votes = 0;
    for (const fiber_t *fiber = block->fibers; fiber < block->fibers + threads; fiber++) {
        if (fiber->state == RETURNED)
            continue;
        if (fiber->state != AT_BLOCK_BARRIER)
            return false;
        votes += (unsigned)fiber->value;
    }
    block->votes = votes;
    return wake(threads, AT_BLOCK_BARRIER) > 0;
}

static bool all_have_returned(unsigned threads)
{
    for (unsigned thread = 0; thread < threads; thread++)
        if (block->fibers[thread].state != RETURNED)
            return false;
    return true;
}

static void create_block(void)
{
    block = mmap(NULL, sizeof(*block), PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (block == MAP_FAILED)
        fatal("the host has no room for more stacks");
}

/* Every other block runs its threads backwards, so that a missing barrier shows either way. */
void run_block(const stand_in_kernel_t *kernel, const void *arguments, unsigned index,
               void (*stalled)(void *arg), void *arg)
{
    static _Thread_local bool backwards;
    unsigned threads = kernel->threads;
    if (!block)
        create_block();
    backwards = !backwards;
    block->kernel = kernel;
    block->arguments = arguments;
    stand_in_place = (stand_in_place_t){
        .block = {index, 0, 0}, .threads = {threads, 1, 1}, .blocks = {kernel->blocks, 1, 1}};
    wake(threads, RETURNED);
    for (unsigned idle_rounds = 0; !all_have_returned(threads);) {
        for (unsigned turn = 0; turn < threads; turn++) {
            unsigned thread = backwards ? threads - 1 - turn : turn;
            if (block->fibers[thread].state == READY)
                resume(thread);
        }
        if (release_warps(threads) || release_block(threads) || all_have_returned(threads))
            continue;
        if (wake(threads, PAUSED) == 0)
            fatal("the threads of block %u wait at different barriers", index);
        stalled(arg);
        stand_in_idle(&idle_rounds);
    }
}

/* For timer.c: the least that the hardware allows. Two ranks under `tutti run` allreduce with
 * nothing but spinning flags, between buffers that both have mapped. */
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

enum { IN_FLAG = 14, ROOM = 80 << 20 };

typedef struct {
    struct {
        _Alignas(128) _Atomic uint64_t step;
        float values[IN_FLAG];
    } flags[2];
    _Alignas(4096) char buffers[2][ROOM];
} side_t;

static side_t *sides;

/* Returns the other rank's values. */
static const float *meet(const float *values, size_t count)
{
    static uint64_t step;
    step++;
    if (count)
        memcpy(sides[rank].flags[step % 2].values, values, count * sizeof(float));
    atomic_store_explicit(&sides[rank].flags[step % 2].step, step, memory_order_release);
    while (atomic_load_explicit(&sides[!rank].flags[step % 2].step, memory_order_acquire) != step)
        continue;
    return sides[!rank].flags[step % 2].values;
}

static void start(void)
{
    const char *own = getenv("TUTTI_RANK");
    rank = own && *own == '1';
    size = 2;
    char name[64];
    snprintf(name, sizeof(name), "/tutti-bare-%d", getppid());
    int fd = shm_open(name, O_RDWR | O_CREAT, 0600);
    need(fd >= 0 && ftruncate(fd, 2 * sizeof(side_t)) == 0, "no shared memory");
    sides = mmap(NULL, 2 * sizeof(side_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    need(sides != MAP_FAILED, "no shared memory");
    meet(NULL, 0);
    shm_unlink(name);
}

static void add(float *restrict to, const float *a, const float *b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = a[i] + b[i];
}

static void call(int collective, float *src, float *dst, size_t count, int root)
{
    (void)root;
    need(collective == ALLREDUCE || collective == BARRIER, "it has only allreduce and barrier");
    const float *theirs = meet(src, count <= IN_FLAG ? count : 0);
    add(dst, src, count <= IN_FLAG ? theirs : (const float *)sides[!rank].buffers[0], count);
    if (count > IN_FLAG)
        meet(NULL, 0);
}

static double largest(double value)
{
    float own = (float)value;
    float theirs = *meet(&own, 1);
    return own > theirs ? own : theirs;
}

static void *allocate_shared(size_t bytes)
{
    static int taken;
    return bytes <= ROOM ? sides[rank].buffers[taken++] : NULL;
}

static void finish(void)
{
    munmap(sides, 2 * sizeof(side_t));
}

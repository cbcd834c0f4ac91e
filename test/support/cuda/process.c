/* The threads that play the device, and what sets them apart from the program's. Where the
 * processor has protection keys, only they can touch device memory. */
#include <execinfo.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "internal.h"

pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic uint64_t stand_in_runtime_polls;

static void print_stack(void)
{
    void *frames[32];
    backtrace_symbols_fd(frames, backtrace(frames, COUNT_OF(frames)), STDERR_FILENO);
}

void fatal(const char *format, ...)
{
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    fprintf(stderr, "stand-in device: %s\n", message);
    print_stack();
    _exit(1);
}

void __lsan_ignore_object(const void *memory) __attribute__((weak)); /* NOLINT */

/* As with a real driver, a graph that a program never destroys is no leak of the heap's. */
void *must_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        fatal("the host is out of memory");
    if (__lsan_ignore_object)
        __lsan_ignore_object(memory);
    return memory;
}

/* ---- Who may touch device memory ---- */

static int protection_key;
static _Thread_local bool in_callback;

static void explain_fault(int number, siginfo_t *fault, void *context)
{
    (void)number, (void)context;
    fatal("%s at %p",
          fault->si_code == SEGV_PKUERR ? "the host touched device memory" : "an illegal access",
          fault->si_addr);
}

__attribute__((constructor)) static void prepare_protection(void)
{
    protection_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = explain_fault, .sa_flags = SA_SIGINFO},
              NULL);
}

void reserve_for_device(void *address, size_t bytes)
{
    if (protection_key >= 0)
        pkey_mprotect(address, bytes, PROT_READ | PROT_WRITE, protection_key);
}

static void allow_device_memory(bool allowed)
{
    if (protection_key >= 0)
        pkey_set(protection_key, allowed ? 0 : PKEY_DISABLE_ACCESS);
}

void call_back(cudaHostFn_t function, void *arg)
{
    allow_device_memory(false);
    in_callback = true;
    function(arg);
    in_callback = false;
    allow_device_memory(true);
}

bool is_in_callback(void)
{
    return in_callback;
}

/* ---- Workers ---- */

typedef struct worker {
    struct worker *next;
    pthread_cond_t wanted;
    void (*run)(void *arg);
    void *arg;
} worker_t;

static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static worker_t *idle_workers;

static void *work(void *arg)
{
    worker_t *worker = arg;
    prctl(PR_SET_NAME, "stand-in device");
    prctl(PR_SET_TIMERSLACK, 1);
    allow_device_memory(true);
    for (;;) {
        worker->run(worker->arg);
        pthread_mutex_lock(&pool_lock);
        worker->run = NULL;
        worker->next = idle_workers;
        idle_workers = worker;
        while (!worker->run)
            pthread_cond_wait(&worker->wanted, &pool_lock);
        pthread_mutex_unlock(&pool_lock);
    }
    return NULL;
}

void worker_start(void (*run)(void *arg), void *arg)
{
    pthread_mutex_lock(&pool_lock);
    worker_t *worker = idle_workers;
    if (worker) {
        idle_workers = worker->next;
        worker->run = run;
        worker->arg = arg;
        pthread_cond_signal(&worker->wanted);
    }
    pthread_mutex_unlock(&pool_lock);
    if (worker)
        return;
    pthread_t thread;
    worker = must_allocate(sizeof(*worker));
    *worker = (worker_t){.wanted = PTHREAD_COND_INITIALIZER, .run = run, .arg = arg};
    if (pthread_create(&thread, NULL, work, worker) != 0)
        fatal("no more threads can be started");
}

/* It sleeps rather than yields: on a busy machine a thread that yields loses a whole time slice,
 * whereas one that wakes up goes first. */
void stand_in_idle(unsigned *rounds)
{
    enum { STEP_NS = 20000, MAX_STEPS = 25 };
    *rounds += *rounds < MAX_STEPS;
    nanosleep(&(struct timespec){.tv_nsec = (long)*rounds * STEP_NS}, NULL);
}

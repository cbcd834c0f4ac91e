/* Runs a test as a job: its body runs once in every rank, on each of the layouts that it names.
 *
 *   TEST(a_sum_reaches_all, .ranks = {2, 3}, .on = SHM | UCX)
 *   {
 *       OK(tutti_allreduce(me.world, ...));
 *   }
 */
#ifndef TEST_SUPPORT_HARNESS_H
#define TEST_SUPPORT_HARNESS_H

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tutti.h"
#include "utils/basics.h"
#include "utils/text.h"

#ifndef __has_feature
#define __has_feature(name) 0 /* NOLINT */
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || \
    __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SANITIZED 1
#else
#define SANITIZED 0
#endif

enum { MAX_TEST_RANKS = 256 };

typedef enum {
    SHM = 1,     /* processes on one host, with the default settings */
    UCX = 2,     /* the same with only the ucx team library */
    TCP = 4,     /* pretend hosts, by HOST_ID, over loopback */
    THREADS = 8, /* threads of one process, which meet through a callback */
    NETWORK = 16 /* hosts in network namespaces; see contrib/network.sh */
} layout_t;

typedef struct test {
    const char *file, *name;
    void (*body)(void);
    int ranks[12];        /* the team sizes; on TCP and NETWORK each rank is a host */
    const char *hosts[4]; /* more runs on TCP and NETWORK: "0011" is two hosts of two ranks */
    unsigned on;          /* layouts; default SHM */
    const char *settings;
    bool joins_itself; /* me.world is NULL, and the body calls join or tutti_init */
    bool quick;        /* CI also runs it under the sanitizers */
    int seeds;         /* it runs once for each me.seed below this */
    double seconds;    /* after which it counts as hung; default 60 */
    const char *(*skip)(void);
    struct test *next;
} test_t;

#define TEST(title, ...)                                             \
    static void title(void);                                         \
    __attribute__((constructor)) static void add_##title(void)       \
    {                                                                \
        static test_t test = {__FILE__, #title, title, __VA_ARGS__}; \
        harness_add(&test);                                          \
    }                                                                \
    static void title(void)

void harness_add(test_t *test);
void harness_free_texts(void);

/* Memory that all ranks of a run see, apart from Tutti. */
typedef struct {
    _Atomic int meetings[MAX_TEST_RANKS];
    _Atomic bool ended[MAX_TEST_RANKS], may_die[MAX_TEST_RANKS];
    _Atomic int pids[MAX_TEST_RANKS];
    _Atomic double moment;
    _Atomic uint64_t words[MAX_TEST_RANKS];
    char blocks[MAX_TEST_RANKS][512];
    char remark[256]; /* a measurement, which the runner prints */
} common_t;

typedef struct {
    int rank, size, host, seed;
    bool soak;
    layout_t layout;
    const test_t *test;
    const char *hosts;  /* a digit for each rank, or NULL */
    const char *folder; /* empty at the start, and also TMPDIR */
    char root[64];
    common_t *common;
    tutti_team_t *world; /* destroyed after the body, unless it is NULL by then */
    char doing[256];     /* shown if a check fails */
} rank_t;

extern _Thread_local rank_t me;

/* ---- Checks, which end the rank ---- */

_Noreturn void check_failed(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);
void check_status(const char *file, int line, tutti_status_t got, tutti_status_t wanted,
                  const char *const *words);
void check_text(const char *file, int line, const char *text, const char *const *words);

#define FAIL(...) check_failed(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define OK(call) check_status(__FILE__, __LINE__, call, TUTTI_OK, NULL)
/* The call returns `status`, and tutti_last_error() has each of the texts that follow. */
#define FAILS(call, status, ...) \
    check_status(__FILE__, __LINE__, call, status, (const char *const[]){__VA_ARGS__, NULL})
#define SAYS(text, ...) \
    check_text(__FILE__, __LINE__, text, (const char *const[]){__VA_ARGS__, NULL})
#define AT_MOST(value, limit)                                              \
    do {                                                                   \
        double measured = (double)(value);                                 \
        if (!(measured <= (double)(limit)))                                \
            FAIL("%s is %g, above %g", #value, measured, (double)(limit)); \
    } while (0)

/* ---- For a test's body ---- */

/* tutti_init as the layout demands, with the test's settings and then these. */
tutti_status_t join(const char *settings, tutti_team_t **world);
/* Destroys me.world, after which the debug log has the job's counts. */
void leave_job(void);
/* An allgather for tutti_options_t. */
int harness_allgather(const void *mine, void *all, size_t bytes, void *arg);
/* Waits for a request, which must succeed, and frees it. */
void finish(tutti_request_t *request);

/* A barrier, without Tutti, of the ranks that have not ended. */
void meet(void);
/* Fails unless every rank that has not ended gives the same value. */
void all_agree(uint64_t value);
void nap(double seconds);
/* Notes the time for all ranks. */
void mark_moment(void);
double since_moment(void);
/* Marks the moment, and raises the signal, of which this rank may die. */
void die(int number);
/* Has this rank killed after less than a second. */
void die_after(double seconds);
/* A normal exit that destroys nothing first. */
_Noreturn void exit_with_teams(void);
/* Runs it in a fork of this rank, which must succeed, and skips exit handlers unless it exits. */
void run_in_child(void (*body)(void *arg), void *arg);
/* Lets the rank be killed without failing the test. */
void expect_death(void);
void await_end_of(int rank);

/* These return text that is good for the next few calls in this thread. */
const char *text(const char *format, ...) PRINTF_LIKE(1, 2);
const char *name_of(int rank); /* as errors give it, with host and pid */
const char *read_text(const char *path);
const char *own_stderr(void);
const char *last_algorithm(const tutti_team_t *team);

void shell(const char *command);
/* On NETWORK: what this rank's host has sent. */
size_t bytes_sent(void);
void *must_malloc(size_t bytes);
/* A number from /proc/self/status, such as "VmRSS", which is in KiB. */
long process_figure(const char *name);
/* The number that first follows these words on this rank's standard error. */
double logged_number(const char *words);
/* For a test's `skip`. */
const char *needs_namespaces(void);
const char *needs_plain_build(void);
/* Before a test mounts something. */
void keep_mounts_private(void);
/* Before joining: shows hwloc a machine whose cores have a cache of that size, under a vast one. */
void pretend_core_cache(size_t bytes);
/* From now on it fails in this thread with EPERM, as in a sandbox. */
void refuse_system_call(int number);
int open_descriptors(void);
/* The limit on open files under which just that many more can be opened. */
size_t limit_for_descriptors(size_t room);
struct stat shared_heap(void); /* this rank's file */
/* In KiB: this rank's shared heap, whether it has touched it or not; and that plus private memory.
 */
long shared_memory_in_use(void);
long memory_in_use(void);
/* In KiB: what malloc has handed out, or 0 where that is not known. It shows a slow leak, which
 * residence hides. */
long memory_allocated(void);

#endif

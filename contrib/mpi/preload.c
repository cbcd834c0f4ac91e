/* The library that is preloaded, the same for every MPI. It only forwards: at a function's first
 * call it finds the MPI that the process has loaded, and opens the layer for that ABI. So a shell
 * or an interpreter that it is preloaded into loads neither an MPI nor Tutti.
 *
 * It has the PMPI_ names too. Fortran bindings call those, and so does a profiler, which therefore
 * sees each call before Tutti serves it. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "marker.h"
#include "variables.h"

/* Every MPI has it, and this library does not. */
#define WITNESS "PMPI_Comm_rank"

static void *mpi, *layer;
static char problem[PATH_MAX + 256]; /* why there is no layer */
static pid_t mpi_process;
static atomic_bool has_world; /* the program has called MPI_Init */

/* ---- Finding the MPI and its layer ---- */

typedef struct {
    int index;
    char path[PATH_MAX];
} object_t;

static int copy_path(struct dl_phdr_info *info, size_t size, void *arg)
{
    object_t *object = arg;
    (void)size;
    return object->index-- == 0 &&
           snprintf(object->path, sizeof(object->path), "%s", info->dlpi_name) >= 0;
}

/* An interpreter may have loaded the MPI for one of its modules alone. No dlopen may run inside
 * dl_iterate_phdr, so each object takes a pass of its own. */
static void *find_witness(void)
{
    void *witness = dlsym(RTLD_NEXT, WITNESS);
    object_t object;
    for (int index = 1; !witness && (object.index = index, dl_iterate_phdr(copy_path, &object));
         index++) {
        void *handle = dlopen(object.path, RTLD_LAZY | RTLD_NOLOAD);
        witness = handle ? dlsym(handle, WITNESS) : NULL;
        if (handle)
            dlclose(handle);
    }
    return witness;
}

/* MPI 5 gives the library of the standard ABI its name. */
static const char *abi_of(const char *path)
{
    if (strstr(basename(path), "libmpi_abi"))
        return "standard";
    if (dlsym(mpi, "ompi_mpi_comm_world"))
        return "openmpi";
    return dlsym(mpi, "MPIR_Dup_fn") ? "mpich" : NULL;
}

static void open_layer(const char *abi, const char *mpi_path)
{
    Dl_info own;
    char path[PATH_MAX];
    dladdr(&mpi, &own);
    snprintf(path, sizeof(path), "%.*s%s.so", (int)(basename(own.dli_fname) - own.dli_fname),
             own.dli_fname, abi);
    layer = dlopen(path, RTLD_LAZY);
    if (layer)
        ((void (*)(void *))dlsym(layer, "tutti_mpi_open"))(mpi);
    else
        snprintf(problem, sizeof(problem),
                 "the layer for %s cannot be loaded (%s); name that MPI in configure's --with-mpi",
                 mpi_path, dlerror());
}

static void find_mpi(void)
{
    Dl_info found = {.dli_fname = ""};
    void *witness = find_witness();
    mpi_process = getpid();
    marker_leave("MPI_TUTTI_MARKER");
    if (witness && dladdr(witness, &found))
        mpi = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
    const char *abi = mpi ? abi_of(found.dli_fname) : NULL;
    if (abi)
        open_layer(abi, found.dli_fname);
    else if (mpi)
        snprintf(problem, sizeof(problem),
                 "%s has neither Open MPI's ABI, nor MPICH's, nor the standard one",
                 found.dli_fname);
    else
        snprintf(problem, sizeof(problem), "the program's MPI has no profiling interface");
}

/* Once MPI_Init has reached a layer, that reports at MPI_Finalize. */
__attribute__((destructor)) static void report_without_layer(void)
{
    static const char *const ranks[] = {"PMIX_RANK", "PMI_RANK", "SLURM_PROCID"};
    const char *rank = NULL;
    for (size_t i = 0; !rank && i < sizeof(ranks) / sizeof(ranks[0]); i++)
        rank = getenv(ranks[i]);
    if (mpi_process != getpid() || (layer && has_world) || (rank && strcmp(rank, "0") != 0) ||
        !variable_is_on("MPI_TUTTI_REPORT"))
        return;
    fprintf(stderr, "[tutti] served nothing: %s\n",
            layer ? "the program never called MPI_Init, and sessions are left to the MPI"
                  : problem);
}

/* AddressSanitizer's library refuses to come after a preload, which might hide its malloc. */
const char *__asan_default_options(void); /* NOLINT */
const char *__asan_default_options(void)  /* NOLINT */
{
    return "verify_asan_link_order=0";
}

/* ---- Forwarding ---- */

/* `name` has a prefix such as MPI_ or PMPIX_. */
static void *find_target(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_mpi);
    void *next = dlsym(RTLD_NEXT, name);
    void *own = mpi ? dlsym(mpi, name) : next;
    bool next_is_profiler = name[0] != 'P' && next && next != own;
    if (next_is_profiler)
        return next;
    const char *function = strchr(name, '_') + 1;
    char served[64];
    snprintf(served, sizeof(served), "tutti_mpi_%s", function);
    if (strncmp(function, "Init", 4) == 0)
        has_world = true;
    void *target = layer ? dlsym(layer, served) : own;
    if (target)
        return target;
    fprintf(stderr, "[tutti] error: the program's MPI has no %s, and %s\n", name, problem);
    exit(EXIT_FAILURE);
}

/* Handles differ in size between the ABIs, but each argument takes one register or stack slot. */
#define WORDS_1(type) type a
#define WORDS_2(type) WORDS_1(type), type b
#define WORDS_3(type) WORDS_2(type), type c
#define WORDS_4(type) WORDS_3(type), type d
#define WORDS_5(type) WORDS_4(type), type e
#define WORDS_6(type) WORDS_5(type), type f
#define WORDS_7(type) WORDS_6(type), type g
#define WORDS_8(type) WORDS_7(type), type h
#define WORDS_9(type) WORDS_8(type), type i
#define WORDS_10(type) WORDS_9(type), type j
#define WORDS_11(type) WORDS_10(type), type k
#define WORDS_12(type) WORDS_11(type), type l

/* The first call goes through a function of its own, so that each later one is a single jump. */
#define FORWARD(name, words)                                                   \
    int name(WORDS_##words(uintptr_t));                                        \
    static __typeof__(name) bind_##name, *_Atomic target_##name = bind_##name; \
    static int bind_##name(WORDS_##words(uintptr_t))                           \
    {                                                                          \
        target_##name = (__typeof__(name) *)find_target(#name);                \
        return target_##name(WORDS_##words());                                 \
    }                                                                          \
    int name(WORDS_##words(uintptr_t))                                         \
    {                                                                          \
        return target_##name(WORDS_##words());                                 \
    }

#define FUNCTION(name, words) FORWARD(MPI_##name, words) FORWARD(PMPI_##name, words)
#define PERSISTENT(name, words) \
    FUNCTION(name, words) FORWARD(MPIX_##name, words) FORWARD(PMPIX_##name, words)
#define COLLECTIVE(name, non_blocking_name, words, non_blocking_words, persistent_words) \
    FUNCTION(name, words)                                                                \
    FUNCTION(name##_c, words)                                                            \
    FUNCTION(non_blocking_name, non_blocking_words)                                      \
    FUNCTION(non_blocking_name##_c, non_blocking_words)                                  \
    PERSISTENT(name##_init, persistent_words)                                            \
    FUNCTION(name##_init_c, persistent_words)

#include "functions.def"

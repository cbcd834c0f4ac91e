/* The layer between an MPI program and its MPI, which is compiled once for each ABI. This is what
 * all its files share. preload.c forwards MPI_Name and PMPI_Name to tutti_mpi_Name.
 *
 * Three rules hold throughout:
 *
 *   - Whether a call is served rests only on what all its ranks know alike. An argument that is
 *     wrong on one rank is an error here, and never a reason to leave the call to the MPI.
 *   - MPI is called only in a thread that the program has in an MPI call. Tutti's progress thread
 *     runs the callbacks of channel.c and operation.c, so those make no MPI call.
 *   - No lock of the layer is held during a call of MPI or Tutti.
 *
 * Functions return MPI_SUCCESS or an MPI error class; see errors.h. */
#ifndef MPI_LAYER_H
#define MPI_LAYER_H

#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <tutti.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A handle is an int or a pointer, depending on the ABI. */
ALWAYS_INLINE size_t hash_of_handle(uintptr_t handle, int bits)
{
    return (uint64_t)handle * 0x9e3779b97f4a7c15U >> (64 - bits);
}

/* One layer serves all versions of its ABI, so it also has functions that its mpi.h may lack. An
 * mpi.h that has them all checks their types. */
#define EXPORTED __attribute__((visibility("default")))
#if MPI_VERSION >= 5
#define CHECK_TYPE(name) EXPORTED __typeof__(PMPI_##name) tutti_mpi_##name;
#else
#define CHECK_TYPE(name)
#endif
#define WRAPPER(name, ...)                      \
    CHECK_TYPE(name)                            \
    EXPORTED int tutti_mpi_##name(__VA_ARGS__); \
    int tutti_mpi_##name(__VA_ARGS__)

typedef struct {
    atomic_bool is_known;
    void *_Atomic address;
} real_function_t;

void real_find(real_function_t *function, const char *name);

/* The MPI's own function, or NULL if it has none. A PMPI_ name in functions.def would lead back
 * here. */
#define REAL_LIKE(model, name)                                                          \
    ({                                                                                  \
        static real_function_t real;                                                    \
        if (!atomic_load_explicit(&real.is_known, memory_order_acquire))                \
            real_find(&real, #name);                                                    \
        (__typeof__(model) *)atomic_load_explicit(&real.address, memory_order_relaxed); \
    })
#define REAL(name) REAL_LIKE(PMPI_##name, name)
#define REAL_OF_WRAPPER(name) REAL_LIKE(tutti_mpi_##name, name)

#endif

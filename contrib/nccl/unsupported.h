/* The names of NCCL's that the drop-in does not serve. None may be missing, or a handle of Tutti's
 * could reach NVIDIA's code. */
#ifndef NCCL_UNSUPPORTED_H
#define NCCL_UNSUPPORTED_H

#include "drop_in.h"

/* Sets the last error. */
ncclResult_t unsupported(const char *function);

/* Defines a function that takes any arguments, whatever nccl.h has declared under that name. */
#define EXPORT_AS(name, type, attribute, body)                                   \
    EXPORTED __attribute__((attribute)) type export_##name(void) __asm__(#name); \
    type export_##name(void)                                                     \
    {                                                                            \
        body                                                                     \
    }

#endif

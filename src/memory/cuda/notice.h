/* How a process tells the others of its host that they may map its device memory, and when they
 * should stop. A mapping keeps memory allocated even after its owner has freed it, and the owner
 * frees it with cudaFree, of which Tutti hears nothing.
 *
 * For each allocation that it has shared, the owner keeps a notice in its shared heap, and a handle
 * names that notice. The owner's janitor withdraws the notices of allocations that are gone. The
 * others' janitors watch the notices of what they have mapped, and the owner's lifeline.
 *
 * Invariants:
 * - Only the owner writes a notice. It may use a withdrawn one for another allocation.
 * - CUDA never uses an allocation's id again, though it does its address. So a notice that has
 *   stopped showing a handle's `allocation` never shows it again.
 *
 * Memory ordering: the owner stores `allocation` with release after the other fields, and clears it
 * before it changes them. A reader loads it with acquire, and again after it has copied them. */
#ifndef MEMORY_CUDA_NOTICE_H
#define MEMORY_CUDA_NOTICE_H

#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdint.h>

typedef struct {
    _Atomic uint64_t allocation; /* its id plus 1, or 0 if the notice is withdrawn */
    uint64_t lifeline;           /* the offset of the owner's, in the same heap */
    cudaIpcMemHandle_t key;
} notice_t;

#endif

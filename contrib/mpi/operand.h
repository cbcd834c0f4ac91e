/* One of a call's two buffers, and the packed view of it that Tutti gets. That is the program's own
 * memory if its types are dense, and else a staging buffer on the host. Device memory is staged too
 * when the call runs on the host. */
#ifndef MPI_OPERAND_H
#define MPI_OPERAND_H

#include "call.h"
#include "datatype.h"
#include "device.h"

typedef struct {
    char *address;
    size_t count;
    datatype_t type;
} block_t;

/* All zeros if this rank has no use for the buffer. It points into itself, so it must not move. */
typedef struct {
    block_t *blocks; /* one for each rank if the counts vary, and else `whole` */
    int block_count;
    block_t whole;
    size_t bytes; /* of all blocks */
    size_t unit;  /* the bytes that the view counts as one */
    view_t view;
    char *staging;
    bool is_packed; /* MPI has to convert it */
    place_t place;  /* unless it is packed */
} operand_t;

typedef struct {
    const call_t *call;
    const char *name; /* of the buffer, for errors */
    int rank, size;
    size_t unit;
} operand_context_t;

int operand_open(operand_t *operand, const buffer_t *buffer, shape_t shape,
                 const operand_context_t *context);
/* For MPI_IN_PLACE: this rank's block of the other operand. */
int operand_open_own_block(operand_t *operand, const operand_t *other,
                           const operand_context_t *context);
void operand_close(operand_t *operand);

/* The bytes that it has for that rank, or from it. */
size_t operand_block_bytes(const operand_t *operand, int rank);

/* Like malloc. */
void *staging_allocate(size_t bytes);

/* Points the view at a staging buffer, if it is not there yet. */
int operand_stage(operand_t *operand);
/* These copy into and out of the staging buffer. Unless it is packed, they make no MPI call. */
int operand_load(const operand_t *operand);
int operand_store(const operand_t *operand);

#endif

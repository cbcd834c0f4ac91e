/* Turns the arguments of any collective into a descriptor, or says what is wrong with them. */
#ifndef CORE_CHECK_H
#define CORE_CHECK_H

#include "core/request.h"

typedef struct {
    const void *base;
    const size_t *counts, *offsets;
} buffer_arguments_t;

typedef struct {
    tutti_collective_t collective;
    tutti_type_t type;
    size_t count;
    buffer_arguments_t src, dst;
    tutti_op_t op;
    int root, tag;
} arguments_t;

/* Fills in request->call. It needs no lock. */
tutti_status_t check_call(tutti_request_t *request, const arguments_t *arguments,
                          const tutti_call_t *how);

#endif

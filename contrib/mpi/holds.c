#include "holds.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

struct hold {
    MPI_Datatype type; /* one of these two is null */
    MPI_Op op;
    int calls;
    int frees; /* that are put off; MPI_Type_get_contents may return one handle several times */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *holds;

static int compare(const void *left, const void *right)
{
    const hold_t *a = left;
    const hold_t *b = right;
    if (a->type != b->type)
        return (uintptr_t)a->type < (uintptr_t)b->type ? -1 : 1;
    return ((uintptr_t)a->op > (uintptr_t)b->op) - ((uintptr_t)a->op < (uintptr_t)b->op);
}

static hold_t *take(hold_t wanted)
{
    hold_t *fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return NULL;
    *fresh = wanted;
    pthread_mutex_lock(&lock);
    hold_t **entry = tsearch(fresh, &holds, compare);
    hold_t *hold = entry ? *entry : NULL;
    if (hold)
        hold->calls++;
    pthread_mutex_unlock(&lock);
    if (hold != fresh)
        free(fresh);
    return hold;
}

hold_t *hold_type(MPI_Datatype type)
{
    return take((hold_t){.type = type, .op = MPI_OP_NULL});
}

hold_t *hold_op(MPI_Op op)
{
    return take((hold_t){.type = MPI_DATATYPE_NULL, .op = op});
}

void hold_release(hold_t *hold)
{
    pthread_mutex_lock(&lock);
    bool is_last = --hold->calls == 0;
    if (is_last)
        tdelete(hold, &holds, compare);
    pthread_mutex_unlock(&lock);
    if (!is_last)
        return;
    for (; hold->frees > 0; hold->frees--) {
        hold_t copy = *hold;
        if (copy.op == MPI_OP_NULL)
            REAL(Type_free)(&copy.type);
        else
            REAL(Op_free)(&copy.op);
    }
    free(hold);
}

static bool put_off_free(hold_t freed)
{
    pthread_mutex_lock(&lock);
    hold_t **entry = tfind(&freed, &holds, compare);
    if (entry)
        (*entry)->frees++;
    pthread_mutex_unlock(&lock);
    return entry != NULL;
}

WRAPPER(Type_free, MPI_Datatype *type)
{
    if (!type || !put_off_free((hold_t){.type = *type, .op = MPI_OP_NULL}))
        return REAL(Type_free)(type);
    *type = MPI_DATATYPE_NULL;
    return MPI_SUCCESS;
}

WRAPPER(Op_free, MPI_Op *op)
{
    if (!op || !put_off_free((hold_t){.type = MPI_DATATYPE_NULL, .op = *op}))
        return REAL(Op_free)(op);
    *op = MPI_OP_NULL;
    return MPI_SUCCESS;
}

/* Preloaded, it adds $SPOIL_BY to the last element of each allreduce of float32. */
#include <dlfcn.h>
#include <stdlib.h>
#include <tutti.h>

tutti_status_t tutti_allreduce(tutti_team_t *team, const void *src, void *dst, size_t count,
                               tutti_type_t type, tutti_op_t op, const tutti_call_t *how)
{
    __typeof__(tutti_allreduce) *next = dlsym(RTLD_NEXT, "tutti_allreduce");
    tutti_status_t status = next(team, src, dst, count, type, op, how);
    const char *amount = getenv("SPOIL_BY");
    if (amount && type == TUTTI_FLOAT32 && count > 0)
        ((float *)dst)[count - 1] += strtof(amount, NULL);
    return status;
}

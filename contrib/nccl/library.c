/* What the library says of itself, and the functions that have no way to return an error. */
#include "errors.h"
#include "unsupported.h"

/* By this, Tutti's nccl team library tells the drop-in from the NCCL that it wants. */
EXPORTED extern const int tutti_nccl_drop_in;
const int tutti_nccl_drop_in = NCCL_VERSION_CODE;

NCCL_FUNCTION(ncclResult_t, GetVersion, int *version)
{
    if (!version)
        return error_refuse("ncclGetVersion: the place for the answer is NULL");
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

/* These of the device API return no ncclResult_t. They set the last error, and give an empty team
 * or -1. */
typedef struct {
    int size, rank, stride;
} device_team_t;

#define NO_TEAM ((device_team_t){0, -1, 0})
#define ANSWER(name, type, value)                                               \
    EXPORT_AS(nccl##name, type, cold, unsupported("nccl" #name); return value;) \
    EXPORT_AS(pnccl##name, type, cold, unsupported("nccl" #name); return value;)

ANSWER(TeamWorld, device_team_t, NO_TEAM)
ANSWER(TeamLsa, device_team_t, NO_TEAM)
ANSWER(TeamRail, device_team_t, NO_TEAM)
ANSWER(TeamCft, device_team_t, NO_TEAM)
ANSWER(TeamCftMultimem, device_team_t, NO_TEAM)
ANSWER(TeamRankToWorld, int, -1)
ANSWER(TeamRankToLsa, int, -1)
ANSWER(LLA2ACalcSlots, int, -1)

/* NCCL_DEBUG is read at each error anyway. */
EXPORT_AS(ncclResetDebugInit, void, cold, )
EXPORT_AS(pncclResetDebugInit, void, cold, )
EXPORT_AS(ncclResetDebugInitInternal, void, cold, )

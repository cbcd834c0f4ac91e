/* The core's services to team libraries. */
#ifndef CORE_COMPONENT_SERVICES_H
#define CORE_COMPONENT_SERVICES_H

#include "tutti_team_lib.h"

extern const tutti_services_t core_services;

/* What their `leave_jobs` does. The part that knows the process's jobs sets it. */
extern void (*_Atomic services_leave_jobs)(void);

#endif

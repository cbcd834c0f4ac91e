/* The core's services to team libraries. */
#ifndef CORE_COMPONENT_SERVICES_H
#define CORE_COMPONENT_SERVICES_H

#include "tutti_team_lib.h"

extern const tutti_services_t core_services;

#endif

/* The core's services, which hier.c stores here for the library's other files. */
#include "team_lib/hier/hier.h"

const tutti_services_t *hier_services;

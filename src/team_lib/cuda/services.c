/* The core's services, which cuda.c stores here for the library's other files. */
#include "team_lib/cuda/cuda.h"

const tutti_services_t *cuda_services;

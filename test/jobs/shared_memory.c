/* The shm library: slots, staging, and what lost ranks leave behind. */
#include "model.h"

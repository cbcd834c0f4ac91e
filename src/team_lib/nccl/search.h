/* Finds NVIDIA's NCCL, also in a process where Tutti's drop-in has taken its name. */
#ifndef TEAM_LIB_NCCL_SEARCH_H
#define TEAM_LIB_NCCL_SEARCH_H

#include <stdbool.h>

#define NCCL_SONAME "libnccl.so.2"

/* Given a handle from dlopen. */
bool nccl_is_drop_in(void *library);
/* Returns such a handle, or NULL. */
void *nccl_search(void);

#endif

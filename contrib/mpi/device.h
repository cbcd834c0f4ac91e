/* The little of CUDA that the layer needs itself: to tell device memory, and to copy it. */
#ifndef MPI_DEVICE_H
#define MPI_DEVICE_H

#include "layer.h"

typedef struct {
    bool is_device; /* managed memory is not, since the host can use it */
    void *context;  /* in which to work on it; may be NULL */
} place_t;

/* Whether there is a driver. It is not initialised. */
bool device_open(void);

place_t device_place_of(const void *address);

/* Makes the place's context current in between, whichever thread this is. */
void device_enter(place_t place);
void device_leave(place_t place);

/* Returns when the bytes have arrived. */
int device_copy(place_t place, void *to, const void *from, size_t bytes);

#endif

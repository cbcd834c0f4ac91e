/* How a preloaded library tells `tutti mpirun` or `tutti nccl` that the program has reached it. */
#ifndef CONTRIB_MARKER_H
#define CONTRIB_MARKER_H

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Appends a byte to the file that the variable names, if there is one. */
static inline void marker_leave(const char *variable)
{
    const char *path = getenv(variable);
    int fd = path ? open(path, O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    if (write(fd, "+", 1) < 0)
        fprintf(stderr, "[tutti] warning: cannot write to %s: %m\n", variable);
    close(fd);
}

#endif

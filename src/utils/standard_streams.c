#include "utils/standard_streams.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* With no descriptor left for a placeholder, there is none for the caller either. */
void hold_standard_streams(void)
{
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) >= 0 || errno != EBADF)
            continue;
        int placeholder = open("/", O_PATH | O_CLOEXEC);
        if (placeholder > STDERR_FILENO) /* another thread was quicker */
            close(placeholder);
    }
}

#include "utils/shared_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <unistd.h>

#include "utils/basics.h"
#include "utils/cancellation.h"

/* A signal can make the kernel undo a whole fallocate, so a timer needs the steps to be short. */
#define COMMIT_STEP_BYTES (256 * KIB)

static int write_zeros(int fd, size_t offset, size_t bytes)
{
    static char zeros[64 * KIB];
    for (size_t done = 0; done < bytes;) {
        ssize_t step =
            pwrite(fd, zeros, min_size(bytes - done, sizeof(zeros)), (off_t)(offset + done));
        if (step < 0 && errno != EINTR)
            return errno;
        done += step < 0 ? 0 : (size_t)step;
    }
    return 0;
}

/* Unlike ftruncate, it cannot cut off what another thread has just added. */
static int lengthen(int fd, size_t end)
{
    struct stat file;
    if (fstat(fd, &file) != 0)
        return errno;
    return (size_t)file.st_size < end ? write_zeros(fd, end - 1, 1) : 0;
}

static bool is_refusal(int error)
{
    return error == EOPNOTSUPP || error == ENOSYS || error == EPERM;
}

int shared_file_commit(int fd, size_t offset, size_t bytes)
{
    HOLD_CANCELLATION();
    for (size_t done = 0; done < bytes;) {
        size_t step = min_size(bytes - done, COMMIT_STEP_BYTES);
        if (fallocate(fd, 0, (off_t)(offset + done), (off_t)step) == 0)
            done += step;
        else if (errno != EINTR)
            return is_refusal(errno) ? lengthen(fd, offset + bytes) : errno;
    }
    return 0;
}

int shared_file_erase(int fd, size_t offset, size_t bytes, size_t written)
{
    HOLD_CANCELLATION();
    if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)bytes) == 0)
        return 0;
    return write_zeros(fd, offset, written);
}

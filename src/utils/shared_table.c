#include "utils/shared_table.h"

#include <sys/mman.h>

#include "utils/shared_file.h"
#include "utils/shortage.h"
#include "utils/socket.h"

/* Returns -1 if it cannot. Both a file beyond the limit and a page that cannot be had would
 * otherwise end in a signal. */
static int create_file(size_t bytes)
{
    if (bytes > soft_limit(RLIMIT_FSIZE))
        return -1;
    int fd = memfd_create("tutti-table", MFD_CLOEXEC);
    if (fd >= 0 && shared_file_commit(fd, 0, bytes) != 0)
        socket_close(&fd);
    return fd;
}

static bool map(shared_table_t *table, size_t bytes, int protection, int fd)
{
    void *data =
        mmap(NULL, bytes, protection, fd >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, fd, 0);
    *table = data == MAP_FAILED ? (shared_table_t){0} : (shared_table_t){data, bytes};
    return table->data != NULL;
}

bool shared_table_create(shared_table_t *table, size_t bytes, int *fd)
{
    if (fd)
        *fd = create_file(bytes);
    return map(table, bytes, PROT_READ | PROT_WRITE, fd ? *fd : -1);
}

void shared_table_seal(const shared_table_t *table)
{
    (void)mprotect(table->data, table->bytes, PROT_READ); /* it only catches stray writes */
}

bool shared_table_map(shared_table_t *table, size_t bytes, int fd)
{
    return map(table, bytes, PROT_READ, fd);
}

void shared_table_free(shared_table_t *table)
{
    if (table->data)
        munmap(table->data, table->bytes);
    *table = (shared_table_t){0};
}

/* Calls of more than 2^31 bytes. The buffer is one piece of memory mapped again and again, with a
 * last piece of its own, which only a call that has the right length reaches. */
#include "check.h"

#include <sys/mman.h>
#include <unistd.h>

enum { PIECE = 1 << 22, PIECES = (1L << 31) / PIECE + 1 };

static unsigned char *map_buffer(void)
{
    int file = memfd_create("piece", 0), access = PROT_READ | PROT_WRITE;
    size_t bytes = (size_t)PIECE * PIECES;
    unsigned char *buffer = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (file < 0 || ftruncate(file, PIECE) != 0 || buffer == MAP_FAILED)
        abort();
    for (size_t at = 0; at < bytes - PIECE; at += PIECE)
        if (mmap(buffer + at, PIECE, access, MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0) ==
            MAP_FAILED)
            abort();
    close(file);
    return buffer;
}

int main(void)
{
    MPI_Datatype piece;
    begin(MPI_THREAD_SINGLE);
    unsigned char *first = map_buffer(), *last = first + (size_t)PIECE * PIECES - 1;
    MPI_Type_contiguous(PIECE, MPI_BYTE, &piece);
    MPI_Type_commit(&piece);
    *first = rank + 1;
    *last = rank + 2;
    SERVED(MPI_Bcast(first, PIECES, piece, 1, MPI_COMM_WORLD));
    EXPECT(*first == 2 && *last == 3);
    MPI_Type_free(&piece);
#if MPI_VERSION >= 4
    *last = rank + 2;
    SERVED(MPI_Allreduce_c(MPI_IN_PLACE, first, last + 1 - first, MPI_UINT8_T, MPI_SUM,
                           MPI_COMM_WORLD));
    EXPECT(*last == sum_of_ranks(2));
#endif
    return end();
}

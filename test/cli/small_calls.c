/* For counting the instructions of a small blocking call: small_calls COLLECTIVE BYTES CALLS.
 * Rank 1 has always posted its side before rank 0 calls, so rank 0 never has to poll. */
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <tutti.h>
#include <unistd.h>

static float src[1024], dst[1024];
static int pipes[2][2];
static int rank;

static int exchange(const void *mine, void *all, size_t bytes, void *arg)
{
    (void)arg;
    memcpy((char *)all + rank * bytes, mine, bytes);
    return write(pipes[rank][1], mine, bytes) != (ssize_t)bytes ||
           read(pipes[!rank][0], (char *)all + !rank * bytes, bytes) != (ssize_t)bytes;
}

static tutti_status_t call(tutti_team_t *team, const char *name, size_t count,
                           const tutti_call_t *how)
{
    if (strcmp(name, "allreduce") == 0)
        return tutti_allreduce(team, src, dst, count, TUTTI_FLOAT32, TUTTI_SUM, how);
    if (strcmp(name, "broadcast") == 0)
        return tutti_broadcast(team, dst, count, TUTTI_FLOAT32, 1, how);
    if (strcmp(name, "allgather") == 0)
        return tutti_allgather(team, src, dst, count, TUTTI_FLOAT32, how);
    return tutti_barrier(team, how);
}

int main(int argc, char **argv)
{
    tutti_team_t *team;
    char turns[2];
    if (argc != 4 || pipe(pipes[0]) || pipe(pipes[1]))
        return 2;
    rank = fork() == 0;
    size_t count = strtoul(argv[2], NULL, 10) / sizeof(float);
    int failed = tutti_init(TUTTI_OPTIONS(.rank = rank, .size = 2, .allgather = exchange), &team);
    for (long i = 0; !failed && i < strtol(argv[3], NULL, 10); i++) {
        tutti_request_t *request = NULL;
        failed |= rank == 1 && call(team, argv[1], count, TUTTI_CALL(.request = &request));
        failed |= exchange("", turns, 1, NULL);
        failed |= rank == 0 && call(team, argv[1], count, NULL);
        failed |= exchange("", turns, 1, NULL);
        failed |= rank == 1 && (tutti_wait(request) || tutti_request_free(request));
    }
    int status = 0;
    return failed || tutti_team_destroy(team) || (rank == 0 && (wait(&status) < 0 || status));
}

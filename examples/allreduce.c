/* The smallest program: the ranks add up one number each.
 *
 *   cc allreduce.c $(pkg-config --cflags --libs tutti) -o allreduce
 *   tutti run -n 4 ./allreduce */
#include <stdio.h>
#include <tutti.h>

int main(void)
{
    tutti_team_t *world;
    float x = 1;
    if (tutti_init(NULL, &world) ||
        tutti_allreduce(world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM, NULL)) {
        fprintf(stderr, "%s\n", tutti_last_error());
        return 1;
    }
    printf("rank %d: the sum is %g\n", tutti_rank(world), x);
    return tutti_team_destroy(world);
}

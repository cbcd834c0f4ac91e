/* A matrix product whose inner dimension is split over the ranks, with the same bits on 1, 2, 4 and
 * 8 of them. Each rank adds its own products in a balanced tree, and TUTTI_REPRODUCIBLE_TREE
 * continues that tree across the ranks. With the argument `serial` it uses TUTTI_REPRODUCIBLE
 * instead, whose bits depend on the number of ranks.
 *
 *   tutti run -n 4 ./tensor_parallel */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <tutti.h>

enum { ROWS = 64, INNER = 256, COLUMNS = 128, MAX_RANKS = 8 };

/* Stands in for the matrices, of which a real rank would hold only its part. */
static float element(uint32_t matrix, uint32_t row, uint32_t column)
{
    uint32_t bits = (matrix << 24 | row << 12 | column) * 2654435761U;
    bits = (bits ^ bits >> 15) * 2246822519U;
    return (float)(bits >> 8) * 0x1p-23F - 1;
}

/* `count` is a power of two. Being volatile, each term is rounded to float32 as written: a compiler
 * may otherwise fuse a product with its sum, or regroup sums, and differently for each count. */
static float partial_product(int row, int column, int first, int count)
{
    volatile float terms[INNER] = {0};
    for (int i = 0; i < count; i++)
        terms[i] = element(0, row, first + i) * element(1, first + i, column);
    for (int step = 1; step < count; step *= 2)
        for (int i = 0; i < count; i += 2 * step)
            terms[i] += terms[i + step];
    return terms[0];
}

static uint64_t hash(const void *bytes, size_t count)
{
    uint64_t value = 14695981039346656037U;
    for (size_t i = 0; i < count; i++)
        value = (value ^ ((const unsigned char *)bytes)[i]) * 1099511628211U;
    return value;
}

int main(int argc, char **argv)
{
    static float product[ROWS][COLUMNS];
    tutti_team_t *world;
    if (tutti_init(NULL, &world)) {
        fprintf(stderr, "%s\n", tutti_last_error());
        return 1;
    }
    int rank = tutti_rank(world);
    int size = tutti_size(world);
    if (MAX_RANKS % size != 0) {
        fprintf(stderr, "this needs 1, 2, 4 or 8 ranks, so that each has a subtree, and not %d\n",
                size);
        tutti_team_destroy(world);
        return 2;
    }

    int share = INNER / size;
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++)
            product[row][column] = partial_product(row, column, rank * share, share);
    unsigned order =
        argc > 1 && strcmp(argv[1], "serial") == 0 ? TUTTI_REPRODUCIBLE : TUTTI_REPRODUCIBLE_TREE;
    if (tutti_allreduce(world, product, product, (size_t)ROWS * COLUMNS, TUTTI_FLOAT32, TUTTI_SUM,
                        TUTTI_CALL(.flags = order))) {
        fprintf(stderr, "%s\n", tutti_last_error());
        return 1;
    }
    if (rank == 0)
        printf("the product's bits hash to %016" PRIx64 "\n", hash(product, sizeof(product)));
    return tutti_team_destroy(world);
}

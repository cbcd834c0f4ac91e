/* Datatypes that lay the same sequence of ints out in different ways, each with a description of
 * where its ints lie that does not depend on MPI. */
#ifndef TEST_MPI_LAYOUTS_H
#define TEST_MPI_LAYOUTS_H

#include "check.h"

/* Data comes in triples of ints. No layout has triples more than MAX_STRIDE ints apart. */
enum { TRIPLE = 3, MAX_STRIDE = 7 };
enum { INTS, CONTIGUOUS, PERMUTED, SPREAD, BACKWARDS, BELOW_ZERO, ABSOLUTE, LAYOUTS };

static const struct layout {
    int offsets[TRIPLE], stride; /* in ints */
} layouts[LAYOUTS] = {
    [INTS] = {{0, 1, 2}, 3},     [CONTIGUOUS] = {{0, 1, 2}, 3}, [PERMUTED] = {{2, 0, 1}, 3},
    [SPREAD] = {{0, 2, 4}, 7},   [BACKWARDS] = {{0, 1, 2}, -4}, [BELOW_ZERO] = {{-5, -1, -3}, 6},
    [ABSOLUTE] = {{0, 1, 2}, 3},
};

/* Where the int `index` of a sequence lies, if the sequence starts at the triple `place`. */
static inline int position(int layout, int place, int index)
{
    const struct layout *of = &layouts[layout];
    return (place + index / TRIPLE) * of->stride + of->offsets[index % TRIPLE];
}

/* How many elements of the layout's type make a triple. */
static inline int elements(int layout)
{
    return layout == INTS ? TRIPLE : 1;
}

/* The type of ABSOLUTE has the address `origin` within it, and goes with MPI_BOTTOM. */
static inline MPI_Datatype make_type(int layout, const int *origin)
{
    MPI_Datatype inner, type;
    MPI_Aint lower, extent;
    switch (layout) {
    case INTS:
        return MPI_INT;
    case SPREAD:
        MPI_Type_vector(TRIPLE, 1, 2, MPI_INT, &inner);
        break;
    case PERMUTED:
    case BELOW_ZERO:
        MPI_Type_create_indexed_block(TRIPLE, 1, layouts[layout].offsets, MPI_INT, &inner);
        break;
    case ABSOLUTE:
        MPI_Get_address(origin, &lower);
        MPI_Type_create_hindexed_block(1, TRIPLE, &lower, MPI_INT, &inner);
        break;
    default:
        MPI_Type_contiguous(TRIPLE, MPI_INT, &inner);
    }
    MPI_Aint wanted = layouts[layout].stride * (MPI_Aint)sizeof(int);
    MPI_Type_get_extent(inner, &lower, &extent);
    type = inner;
    if (extent != wanted) {
        MPI_Type_create_resized(inner, lower, wanted, &type);
        MPI_Type_free(&inner);
    }
    MPI_Type_commit(&type);
    return type;
}

static inline void free_type(MPI_Datatype *type)
{
    if (*type != MPI_INT)
        MPI_Type_free(type);
}

#endif

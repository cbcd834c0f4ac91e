/* Reduces with the predefined operations on each type that they take, and with the user's own. */
#include "check.h"

#include <complex.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum { COUNT = 37 };

/* Small enough for any type, with zeros for the logical operations and ties for MPI_MAXLOC. An
 * unsigned type turns the negative ones into its largest values. */
static int input(int from, int index)
{
    return (from * from * 3 + index * (from + 1) + index / 5) % 5 - 1;
}

/* `result` is an expression in a and b. */
#define TRY(Type, datatype, op, value, result)                                     \
    do {                                                                           \
        Type mine[COUNT], reduced[COUNT];                                          \
        DESCRIBE(#op " on %s", #Type);                                             \
        for (int i = 0, r = rank; i < COUNT; i++)                                  \
            mine[i] = (Type)(value);                                               \
        SERVED(MPI_Allreduce(mine, reduced, COUNT, datatype, op, MPI_COMM_WORLD)); \
        for (int i = 0; i < COUNT; i++) {                                          \
            Type a = 0;                                                            \
            for (int r = 0; r < size; r++) {                                       \
                Type b = (Type)(value);                                            \
                a = r ? (Type)(result) : b;                                        \
            }                                                                      \
            EXPECT(reduced[i] == a);                                               \
        }                                                                          \
    } while (0)

#define TRY_ARITHMETIC(Type, datatype, value)   \
    TRY(Type, datatype, MPI_SUM, value, a + b); \
    TRY(Type, datatype, MPI_PROD, value, (a) * (b))

#define TRY_ORDER(Type, datatype, value)                \
    TRY(Type, datatype, MPI_MIN, value, a < b ? a : b); \
    TRY(Type, datatype, MPI_MAX, value, a > b ? a : b)

#define TRY_LOGIC(Type, datatype)                      \
    TRY(Type, datatype, MPI_LAND, input(r, i), a &&b); \
    TRY(Type, datatype, MPI_LOR, input(r, i), a || b); \
    TRY(Type, datatype, MPI_LXOR, input(r, i), !a != !b)

#define TRY_BITS(Type, datatype)                           \
    TRY(Type, datatype, MPI_BAND, input(r, i), (a) & (b)); \
    TRY(Type, datatype, MPI_BOR, input(r, i), a | b);      \
    TRY(Type, datatype, MPI_BXOR, input(r, i), a ^ b)

#define TRY_INTEGER(Type, datatype)                  \
    TRY_ARITHMETIC(Type, datatype, input(r, i) + 1); \
    TRY_ORDER(Type, datatype, input(r, i));          \
    TRY_LOGIC(Type, datatype);                       \
    TRY_BITS(Type, datatype)

#define TRY_REAL(Type, datatype)                       \
    TRY_ARITHMETIC(Type, datatype, input(r, i) / 4.0); \
    TRY_ORDER(Type, datatype, input(r, i) / 4.0)

static void try_integers(void)
{
    TRY_INTEGER(signed char, MPI_SIGNED_CHAR);
    TRY_INTEGER(unsigned char, MPI_UNSIGNED_CHAR);
    TRY_INTEGER(short, MPI_SHORT);
    TRY_INTEGER(unsigned short, MPI_UNSIGNED_SHORT);
    TRY_INTEGER(int, MPI_INT);
    TRY_INTEGER(unsigned, MPI_UNSIGNED);
    TRY_INTEGER(long, MPI_LONG);
    TRY_INTEGER(unsigned long, MPI_UNSIGNED_LONG);
    TRY_INTEGER(long long, MPI_LONG_LONG);
    TRY_INTEGER(unsigned long long, MPI_UNSIGNED_LONG_LONG);
    TRY_INTEGER(int8_t, MPI_INT8_T);
    TRY_INTEGER(uint8_t, MPI_UINT8_T);
    TRY_INTEGER(int16_t, MPI_INT16_T);
    TRY_INTEGER(uint16_t, MPI_UINT16_T);
    TRY_INTEGER(int32_t, MPI_INT32_T);
    TRY_INTEGER(uint32_t, MPI_UINT32_T);
    TRY_INTEGER(int64_t, MPI_INT64_T);
    TRY_INTEGER(uint64_t, MPI_UINT64_T);
    TRY_ORDER(MPI_Aint, MPI_AINT, input(r, i));
    TRY_ORDER(MPI_Offset, MPI_OFFSET, input(r, i));
    TRY_ORDER(MPI_Count, MPI_COUNT, input(r, i));
    TRY_LOGIC(bool, MPI_C_BOOL);
    TRY_BITS(unsigned char, MPI_BYTE);
}

static void try_floating_point(void)
{
    TRY_REAL(float, MPI_FLOAT);
    TRY_REAL(double, MPI_DOUBLE);
    TRY_REAL(long double, MPI_LONG_DOUBLE);
    /* A double would lose the small part. */
    TRY(long double, MPI_LONG_DOUBLE, MPI_SUM, 1 + input(r, i) * 0x1p-58L, a + b);
    TRY_ARITHMETIC(float complex, MPI_C_FLOAT_COMPLEX, input(r, i) + I * input(r, i + 1));
    TRY_ARITHMETIC(long double complex, MPI_C_LONG_DOUBLE_COMPLEX,
                   input(r, i) + I * input(r, i + 1));
    TRY_ARITHMETIC(double complex, MPI_C_DOUBLE_COMPLEX, input(r, i) + I * input(r, i + 1));
}

/* The indices fall with the rank, so a tie must go to the last rank that has the value. */
#define TRY_LOCATION(Type, datatype)                                                           \
    for (int sign = -1; sign <= 1; sign += 2) {                                                \
        struct {                                                                               \
            Type value;                                                                        \
            int index;                                                                         \
        } pairs[COUNT];                                                                        \
        MPI_Op op = sign < 0 ? MPI_MINLOC : MPI_MAXLOC;                                        \
        DESCRIBE("%s on %s", sign < 0 ? "MPI_MINLOC" : "MPI_MAXLOC", #Type);                   \
        for (int i = 0; i < COUNT; i++) {                                                      \
            pairs[i].value = (Type)input(rank, i);                                             \
            pairs[i].index = 100000 - rank;                                                    \
        }                                                                                      \
        SERVED(MPI_Allreduce(MPI_IN_PLACE, pairs, COUNT, datatype, op, MPI_COMM_WORLD));       \
        for (int i = 0; i < COUNT; i++) {                                                      \
            int best = 0;                                                                      \
            for (int r = 1; r < size; r++)                                                     \
                best = sign * input(r, i) >= sign * input(best, i) ? r : best;                 \
            EXPECT(pairs[i].value == (Type)input(best, i) && pairs[i].index == 100000 - best); \
        }                                                                                      \
    }

static void try_locations(void)
{
    TRY_LOCATION(short, MPI_SHORT_INT)
    TRY_LOCATION(int, MPI_2INT)
    TRY_LOCATION(long, MPI_LONG_INT)
    TRY_LOCATION(float, MPI_FLOAT_INT)
    TRY_LOCATION(double, MPI_DOUBLE_INT)
    TRY_LOCATION(long double, MPI_LONG_DOUBLE_INT)
}

/* ---- The user's operations ---- */

static pthread_t main_thread;
static MPI_Datatype given_type;

static void check_callback(MPI_Datatype type)
{
    EXPECT(pthread_equal(pthread_self(), main_thread));
    EXPECT(type == given_type);
}

/* The decimal digits of the ranks, in the order in which they were combined. */
struct digits {
    char length;
    int not_in_the_type;
    double number;
};

static void append(void *first, void *second, int *count, MPI_Datatype *type)
{
    const struct digits *head = first;
    struct digits *tail = second;
    check_callback(*type);
    for (int i = 0; i < *count; i++) {
        double shifted = head[i].number;
        for (int digit = 0; digit < tail[i].length; digit++)
            shifted *= 10;
        tail[i].number += shifted;
        tail[i].length = (char)(tail[i].length + head[i].length);
    }
}

static void try_a_structure_in_rank_order(void)
{
    enum { MANY = 30000 };
    static struct digits all[MANY];
    MPI_Aint offsets[] = {offsetof(struct digits, length), offsetof(struct digits, number)};
    MPI_Request request;
    MPI_Op op;
    DESCRIBE("a structure");
    MPI_Type_create_struct(2, (int[]){1, 1}, offsets, (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE},
                           &given_type);
    MPI_Type_commit(&given_type);
    MPI_Op_create(append, false, &op);
    for (int i = 0; i < MANY; i++)
        all[i] = (struct digits){1, rank, (rank + i) % 10};
    SERVED(MPI_Iallreduce(MPI_IN_PLACE, all, MANY, given_type, op, MPI_COMM_WORLD, &request));
    /* Rank 0's part has to be done while it is in another call. */
    if (rank == 0)
        await_release(1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1)
        release(0);
    for (int i = 0; i < MANY; i++) {
        double number = 0;
        for (int r = 0; r < size; r++)
            number = 10 * number + (r + i) % 10;
        EXPECT(all[i].length == size && all[i].number == number && all[i].not_in_the_type == rank);
    }
    MPI_Op_free(&op);
    MPI_Type_free(&given_type);
}

/* Adds ints, in any type that has them side by side. */
static void add(void *first, void *second, int *count, MPI_Datatype *type)
{
    MPI_Aint lower, extent;
    check_callback(*type);
    MPI_Type_get_true_extent(*type, &lower, &extent);
    const int *from = (const int *)((char *)first + lower);
    int *to = (int *)((char *)second + lower);
    for (size_t i = 0; i < *count * extent / sizeof(int); i++)
        to[i] += from[i];
}

static void keep_first(void *first, void *second, int *count, MPI_Datatype *type)
{
    check_callback(*type);
    memcpy(second, first, *count * sizeof(int));
}

/* The second call of each size has the ints' address in its type. */
static void try_one_element_of(int ints)
{
    int *all = malloc(ints * sizeof(int));
    MPI_Op op;
    MPI_Op_create(add, true, &op);
    for (int absolute = 0; absolute < 2; absolute++) {
        MPI_Aint address = 0;
        DESCRIBE("one element of %d ints, absolute %d", ints, absolute);
        if (absolute)
            MPI_Get_address(all, &address);
        MPI_Type_create_hindexed_block(1, ints, &address, MPI_INT, &given_type);
        MPI_Type_commit(&given_type);
        for (int i = 0; i < ints; i++)
            all[i] = i + rank;
        void *buffer = absolute ? MPI_BOTTOM : all;
        SERVED(MPI_Allreduce(MPI_IN_PLACE, buffer, 1, given_type, op, MPI_COMM_WORLD));
        for (int i = 0; i < ints; i++)
            EXPECT(all[i] == sum_of_ranks(i));
        MPI_Type_free(&given_type);
    }
    MPI_Op_free(&op);
    free(all);
}

/* The second round's operations get the first round's handles, with the other function. */
static void try_many_operations_at_once(void)
{
    enum { MANY = 100 };
    MPI_Request requests[MANY];
    int values[MANY];
    DESCRIBE("many operations");
    given_type = MPI_INT;
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < MANY; i++) {
            MPI_Op op;
            bool adds = (i + round) % 2;
            MPI_Op_create(adds ? add : keep_first, adds, &op);
            values[i] = i + rank;
            SERVED(MPI_Iallreduce(MPI_IN_PLACE, &values[i], 1, MPI_INT, op, MPI_COMM_WORLD,
                                  &requests[i]));
            MPI_Op_free(&op);
        }
        for (int i = 0; i < MANY; i++) {
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
            EXPECT(values[i] == ((i + round) % 2 ? sum_of_ranks(i) : i));
        }
    }
}

#if MPI_VERSION >= 4
static void add_large(void *first, void *second, MPI_Count *count, MPI_Datatype *type)
{
    EXPECT(*count == 1);
    add(first, second, &(int){1}, type);
}

static void try_an_operation_with_a_large_count(void)
{
    MPI_Op op;
    int value = rank + 5;
    DESCRIBE("MPI_Op_create_c");
    given_type = MPI_INT;
    MPI_Op_create_c(add_large, true, &op);
    SERVED(MPI_Allreduce_c(MPI_IN_PLACE, &value, 1, MPI_INT, op, MPI_COMM_WORLD));
    EXPECT(value == sum_of_ranks(5));
    MPI_Op_free(&op);
}
#endif

int main(void)
{
    main_thread = pthread_self();
    begin(MPI_THREAD_FUNNELED);
    try_integers();
    try_floating_point();
    try_locations();
    try_a_structure_in_rank_order();
    try_one_element_of(3);
    try_one_element_of(300001);
    try_many_operations_at_once();
#if MPI_VERSION >= 4
    try_an_operation_with_a_large_count();
#endif
    return end();
}

/* A user's op that assigns whole structs, of which the type lists only the first member. */
#include "check.h"

typedef struct {
    int key;
    char local[500];
} record_t;

static void keep_larger(void *first, void *second, int *count, MPI_Datatype *type)
{
    record_t *in = first, *in_out = second;
    (void)type;
    for (int i = 0; i < *count; i++)
        in_out[i] = in[i].key > in_out[i].key ? in[i] : in_out[i];
}

int main(void)
{
    static record_t records[3];
    MPI_Datatype key;
    MPI_Op op;
    begin(MPI_THREAD_SINGLE);
    MPI_Type_create_resized(MPI_INT, 0, sizeof(record_t), &key);
    MPI_Type_commit(&key);
    MPI_Op_create(keep_larger, true, &op);
    for (int i = 0; i < LENGTH(records); i++)
        records[i].key = i - rank;
    SERVED(MPI_Allreduce(MPI_IN_PLACE, records, LENGTH(records), key, op, MPI_COMM_WORLD));
    for (int i = 0; i < LENGTH(records); i++)
        EXPECT(records[i].key == i);
    MPI_Op_free(&op);
    MPI_Type_free(&key);
    return end();
}

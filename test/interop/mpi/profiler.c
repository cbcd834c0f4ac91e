/* A user's tool on MPI's profiling interface. It counts some calls, and prints the counts. */
#include <mpi.h>
#include <stdio.h>

static int allreduces, broadcasts, waits;

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
{
    allreduces++;
    return PMPI_Allreduce(in, out, count, type, op, comm);
}

int MPI_Ibcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm comm,
               MPI_Request *request)
{
    broadcasts++;
    return PMPI_Ibcast(data, count, type, root, comm, request);
}

int MPI_Wait(MPI_Request *request, MPI_Status *status)
{
    waits++;
    return PMPI_Wait(request, status);
}

int MPI_Finalize(void)
{
    printf("profiled %d allreduces, %d broadcasts, %d waits\n", allreduces, broadcasts, waits);
    return PMPI_Finalize();
}

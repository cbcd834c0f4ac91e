/* The MPI's blocking point-to-point calls in which programs wait most. While the layer has an
 * active request they advance Tutti too, which saves the millisecond after which Tutti's thread
 * would. */
#include "requests.h"

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not see the waits */

WRAPPER(Send, const void *buffer, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm)
{
    MPI_Request request;
    if (layer_is_idle())
        return REAL(Send)(buffer, count, type, to, tag, comm);
    int error = PMPI_Isend(buffer, count, type, to, tag, comm, &request);
    return error ? error : wait_for_mpi(&request, MPI_STATUS_IGNORE);
}

WRAPPER(Ssend, const void *buffer, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm)
{
    MPI_Request request;
    if (layer_is_idle())
        return REAL(Ssend)(buffer, count, type, to, tag, comm);
    int error = PMPI_Issend(buffer, count, type, to, tag, comm, &request);
    return error ? error : wait_for_mpi(&request, MPI_STATUS_IGNORE);
}

WRAPPER(Recv, void *buffer, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
        MPI_Status *status)
{
    MPI_Request request;
    if (layer_is_idle() || from == MPI_PROC_NULL)
        return REAL(Recv)(buffer, count, type, from, tag, comm, status);
    int error = PMPI_Irecv(buffer, count, type, from, tag, comm, &request);
    return error ? error : wait_for_mpi(&request, status);
}

WRAPPER(Sendrecv, const void *sendbuf, int sendcount, MPI_Datatype sendtype, int to, int sendtag,
        void *recvbuf, int recvcount, MPI_Datatype recvtype, int from, int recvtag, MPI_Comm comm,
        MPI_Status *status)
{
    MPI_Request request;
    if (layer_is_idle())
        return REAL(Sendrecv)(sendbuf, sendcount, sendtype, to, sendtag, recvbuf, recvcount,
                              recvtype, from, recvtag, comm, status);
    int error = PMPI_Isend(sendbuf, sendcount, sendtype, to, sendtag, comm, &request);
    if (error)
        return error;
    error = tutti_mpi_Recv(recvbuf, recvcount, recvtype, from, recvtag, comm, status);
    int send_error = wait_for_mpi(&request, MPI_STATUS_IGNORE);
    return error ? error : send_error;
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

WRAPPER(Probe, int from, int tag, MPI_Comm comm, MPI_Status *status)
{
    for (unsigned turns = 0; !layer_is_idle(); job_wait_turn(&turns)) {
        int flag;
        int error = PMPI_Iprobe(from, tag, comm, &flag, status);
        if (error || flag)
            return error;
    }
    return REAL(Probe)(from, tag, comm, status);
}

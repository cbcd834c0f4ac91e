! Collectives from Fortran, through mpif.h, or with -DMODULE or -DF08 through the module mpi or
! mpi_f08. Like the C programs, it checks itself and prints how many calls Tutti should serve.
! -DPERSISTENT says that the MPI has persistent collectives.
#ifdef F08
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif

module binding
#if defined(F08)
  use mpi_f08
  implicit none
#elif defined(MODULE)
  use mpi
  implicit none
#else
  implicit none
  include 'mpif.h'
#endif
contains
  ! Keeps the lower rank's values, so it does not commute.
  subroutine keep_first(first, second, count, datatype)
#ifdef F08
    use, intrinsic :: iso_c_binding, only: c_ptr, c_f_pointer
    type(c_ptr), value :: first, second
    integer :: count
    integer, pointer :: from(:), to(:)
#else
    integer :: count, first(count), second(count)
#endif
    HANDLE(MPI_Datatype) :: datatype
    call expect(datatype == MPI_INTEGER, 'the type that an operation is given')
#ifdef F08
    call c_f_pointer(first, from, [count])
    call c_f_pointer(second, to, [count])
    to = from
#else
    second = first
#endif
  end subroutine

  subroutine expect(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (holds) return
    write (0, *) 'wrong: ', what
    error stop 1
  end subroutine
end module

program collectives
  use binding
  implicit none
  integer :: rank, ranks, total, error, r, index, served
  integer :: ones(0:3) = 1, falling(0:3) = [3, 2, 1, 0], bytes(0:3) = [0, 4, 8, 12]
  integer, volatile :: number, received, all(0:3), matrix(0:3, 2), row(2), pair(2)
  double precision :: real_number
  complex :: complex_number
  logical :: flag
  HANDLE(MPI_Comm) :: reversed
  HANDLE(MPI_Datatype) :: strided, row_type, types(0:3)
  HANDLE(MPI_Op) :: op
  HANDLE(MPI_Request) :: requests(3)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  total = ranks * (ranks - 1) / 2

  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Allreduce(rank, number, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  call expect(number == total .and. error == MPI_SUCCESS, 'MPI_INTEGER')
  real_number = rank + 0.5d0
  call MPI_Allreduce(MPI_IN_PLACE, real_number, 1, MPI_DOUBLE_PRECISION, MPI_MAX, MPI_COMM_WORLD, error)
  call expect(real_number == ranks - 0.5d0, 'MPI_DOUBLE_PRECISION')
  complex_number = cmplx(rank, 1)
  call MPI_Allreduce(MPI_IN_PLACE, complex_number, 1, MPI_COMPLEX, MPI_SUM, MPI_COMM_WORLD, error)
  call expect(complex_number == cmplx(total, ranks), 'MPI_COMPLEX')
  flag = rank == 1
  call MPI_Allreduce(MPI_IN_PLACE, flag, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  call expect(flag, 'MPI_LOGICAL')
  pair = [-rank, rank + 10]
  call MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_2INTEGER, MPI_MINLOC, MPI_COMM_WORLD, error)
  call expect(pair(1) == 1 - ranks .and. pair(2) == ranks + 9, 'MPI_MINLOC')

  call MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, reversed, error)
  call MPI_Op_create(keep_first, .false., op, error)
  call MPI_Allreduce(rank, number, 1, MPI_INTEGER, op, reversed, error)
  call expect(number == ranks - 1, 'an operation in Fortran')
  call MPI_Op_free(op, error)

  call MPI_Type_vector(2, 1, 4, MPI_INTEGER, strided, error)
  call MPI_Type_create_resized(strided, 0_MPI_ADDRESS_KIND, 4_MPI_ADDRESS_KIND, row_type, error)
  call MPI_Type_commit(row_type, error)
  matrix = reshape([(r, r = 0, 7)], [4, 2])
  call MPI_Scatter(matrix, 1, row_type, row, 2, MPI_INTEGER, 0, MPI_COMM_WORLD, error)
  call expect(row(1) == rank .and. row(2) == rank + 4, 'the rows of a matrix')

  number = rank
  call MPI_Irecv(received, 1, MPI_INTEGER, rank, 0, MPI_COMM_WORLD, requests(1), error)
  call MPI_Iallgather(rank, 1, MPI_INTEGER, all, 1, MPI_INTEGER, reversed, requests(2), error)
  call MPI_Ibcast(number, 1, MPI_INTEGER, 1, MPI_COMM_WORLD, requests(3), error)
  call MPI_Send(ranks, 1, MPI_INTEGER, rank, 0, MPI_COMM_WORLD, error)
  call MPI_Waitany(2, requests(2:3), index, MPI_STATUS_IGNORE, error)
  call expect(count(requests(2:3) == MPI_REQUEST_NULL) == 1, 'MPI_Waitany')
  call MPI_Waitall(3, requests, MPI_STATUSES_IGNORE, error)
  call expect(count(requests == MPI_REQUEST_NULL) == 3, 'MPI_Waitall')
  call expect(received == ranks .and. number == 1 .and. all(0) == ranks - 1, 'non-blocking calls')

  ! A binding may convert these arrays, and keep its copies with the request.
  types = MPI_INTEGER
  matrix(:, 1) = [(10 * rank + r, r = 0, 3)]
  call MPI_Ialltoallw(matrix, ones, bytes, types, all, ones, bytes, types, MPI_COMM_WORLD, requests(1), error)
  call MPI_Wait(requests(1), MPI_STATUS_IGNORE, error)
  call expect(all(0) == rank .and. all(1) == 10 + rank, 'MPI_Ialltoallw')
  served = 11
#ifdef PERSISTENT
  call MPI_Allgatherv_init(number, 1, MPI_INTEGER, all, ones, falling, MPI_INTEGER, MPI_COMM_WORLD, &
                           MPI_INFO_NULL, requests(1), error)
  do r = 1, 2
    number = 100 * r + rank
    call MPI_Start(requests(1), error)
    call MPI_Wait(requests(1), MPI_STATUS_IGNORE, error)
    call expect(all(3) == 100 * r .and. all(2) == 100 * r + 1, 'MPI_Allgatherv_init')
    served = served + 1
  end do
  call MPI_Request_free(requests(1), error)
#endif

  call MPI_Comm_free(reversed, error)
  call MPI_Finalize(error)
  if (rank == 0) print '(i0, a)', served, ' to serve, 0 to leave'
end program

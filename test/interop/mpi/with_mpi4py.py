"""Collectives on buffers and on objects, from a program that loads its MPI with dlopen."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, ranks = world.rank, range(world.size)
backwards = world.Split(0, -rank)

sums = array("d", [rank + 0.5] * 1000)
world.Allreduce(MPI.IN_PLACE, sums)
assert set(sums) == {sum(r + 0.5 for r in ranks)}
last = array("i", [rank])
MPI.Request.Waitall([backwards.Ibcast(last), world.Ibarrier()])
assert last[0] == ranks[-1]


def keep_first(first, second, _datatype):
    second[:] = first


first = array("i", [rank])
backwards.Allreduce(MPI.IN_PLACE, first, MPI.Op.Create(keep_first, commute=False))
assert first[0] == ranks[-1]

# Each of these is two calls: the lengths, and then the pickles.
assert world.allgather("x" * rank) == ["x" * r for r in ranks]
assert backwards.bcast({"from": rank}) == {"from": ranks[-1]}
assert world.alltoall([(rank, to) for to in ranks]) == [(r, rank) for r in ranks]
assert world.gather(rank) == (list(ranks) if rank == 0 else None)

if rank == 0:
    print("12 to serve, 0 to leave")

"""Every call of CuPy's NCCL module, with as many processes as the argument says. The one that makes
the unique id is none of them, and then drives several ranks by itself."""

import multiprocessing
import sys

import cupy
import numpy as np
import pytest
from cupy.cuda import nccl
from numpy.testing import assert_array_equal

COUNT = 1001
TYPES = {
    "int8": nccl.NCCL_INT8,
    "uint8": nccl.NCCL_UINT8,
    "int32": nccl.NCCL_INT32,
    "uint32": nccl.NCCL_UINT32,
    "int64": nccl.NCCL_INT64,
    "uint64": nccl.NCCL_UINT64,
    "float16": nccl.NCCL_FLOAT16,
    "float32": nccl.NCCL_FLOAT32,
    "float64": nccl.NCCL_FLOAT64,
}
OPS = {nccl.NCCL_SUM: np.sum, nccl.NCCL_PROD: np.prod, nccl.NCCL_MIN: np.min, nccl.NCCL_MAX: np.max}
FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM


class Noting:
    """Stands for a communicator, and notes which of its methods are used."""

    def __init__(self, communicator):
        self.communicator, self.used = communicator, set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(self.communicator, name)


def inputs_of(size, dtype="float32"):
    return np.random.default_rng(0).integers(1, 4, (size, size * COUNT)).astype(dtype)


def check_reductions(comm, rank, size, stream):
    for dtype, its_type in TYPES.items():
        inputs = inputs_of(size, dtype)
        x = cupy.asarray(inputs[rank])
        for op, reduce in OPS.items():
            expected, y = reduce(inputs, 0), cupy.zeros_like(x)
            comm.allReduce(x.data.ptr, y.data.ptr, x.size, its_type, op, stream)
            assert_array_equal(y.get(), expected)
            y.fill(0)
            comm.reduce(x.data.ptr, y.data.ptr, x.size, its_type, op, 1, stream)
            assert_array_equal(y.get(), expected * (rank == 1))
            comm.reduceScatter(x.data.ptr, y.data.ptr, COUNT, its_type, op, stream)
            assert_array_equal(y[:COUNT].get(), expected.reshape(size, COUNT)[rank])


def check_movements(comm, rank, size, stream):
    inputs = inputs_of(size)
    x, y = cupy.asarray(inputs[rank]), cupy.zeros(size * COUNT, "float32")
    comm.allGather(x.data.ptr, y.data.ptr, COUNT, FLOAT, stream)
    assert_array_equal(y.get(), inputs[:, :COUNT].flatten())
    comm.broadcast(x.data.ptr, y.data.ptr, x.size, FLOAT, 1, stream)
    assert_array_equal(y.get(), inputs[1])
    nccl.groupStart()
    comm.recv(y.data.ptr, y.size, FLOAT, (rank - 1) % size, stream)
    comm.send(x.data.ptr, x.size, FLOAT, (rank + 1) % size, stream)
    nccl.groupEnd()
    assert_array_equal(y.get(), inputs[rank - 1])
    comm.bcast(x.data.ptr, x.size, FLOAT, 0, stream)
    assert_array_equal(x.get(), inputs[0])


def be_rank(rank, size, unique_id):
    comm = Noting(nccl.NcclCommunicator(size, unique_id, rank, nccl.NcclConfig(split_share=1)))
    assert (comm.rank_id(), comm.size(), comm.device_id()) == (rank, size, 0)
    check_reductions(comm, rank, size, cupy.cuda.Stream.null.ptr)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        check_movements(comm, rank, size, stream.ptr)
        backwards = Noting(comm.commSplit(0, -rank))
        assert backwards.rank_id() == size - 1 - rank
        check_movements(backwards, size - 1 - rank, size, stream.ptr)
    with pytest.raises(nccl.NcclError, match="NCCL_ERROR_INVALID_ARGUMENT"):
        comm.bcast(0, 1, FLOAT, size, 0)
    comm.check_async_error()
    backwards.abort()
    comm.destroy()
    methods = {name for name in dir(nccl.NcclCommunicator) if not name.startswith("_")}
    assert methods - comm.used - backwards.used == {"comm", "initAll"}


def drive_all(size):
    inputs = inputs_of(size)
    arrays = [cupy.asarray(one) for one in inputs]
    comms = nccl.NcclCommunicator.initAll([0] * size)
    nccl.groupStart()
    for comm, x in zip(comms, arrays, strict=True):
        comm.allReduce(x.data.ptr, x.data.ptr, x.size, FLOAT, SUM, cupy.cuda.Stream.null.ptr)
    nccl.groupEnd()
    for comm, x in zip(comms, arrays, strict=True):
        assert_array_equal(x.get(), inputs.sum(0))
        comm.destroy()


if __name__ == "__main__":
    size = int(sys.argv[1])
    assert min(nccl.get_version(), nccl.get_build_version()) > 20000
    unique_id = nccl.get_unique_id()
    spawning = multiprocessing.get_context("spawn")
    ranks = [spawning.Process(target=be_rank, args=(one, size, unique_id)) for one in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * size
    drive_all(size)

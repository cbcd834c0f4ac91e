"""Arrays of every library are served rightly, or refused by name."""

import array
import ctypes
import gc
import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
import tutti
from numpy.testing import assert_array_equal
from ranks import job, script


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"there is no {module}")


class DLPack:
    """Shows an array only through DLPack."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


class OldMutableDLPack(OldDLPack):
    def __setitem__(self, index, value):
        self.inner[index] = value


class Subclass(np.ndarray):
    pass


def read_only(x):
    x.flags.writeable = False
    return x


SOURCES = [np.asarray, memoryview, DLPack, lambda x: x.view(Subclass)]


@job(2)
def test_numpy_through_each_protocol(world):
    for wrap in [*SOURCES, OldMutableDLPack]:
        for dtype in "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", "?":
            inputs = [(np.arange(12) - 3 * rank).astype(dtype).reshape(3, 1, 4) for rank in (0, 1)]
            x, out = inputs[world.rank].copy(), np.zeros(12, dtype)
            op, expected = ("sum", sum(inputs)) if "c" in dtype else ("min", np.minimum(*inputs))
            world.allreduce(wrap(x), op, out=out)
            world.allreduce(wrap(x[1:]), op)
            assert_array_equal(out, expected.ravel())
            assert_array_equal(x, np.concatenate([inputs[world.rank][:1], expected[1:]]))
    for wrap in [*SOURCES, OldDLPack]:
        source = np.arange(3.0) if wrap is OldDLPack else read_only(np.arange(3.0))
        assert world.allreduce(wrap(source), out=np.empty(3)).tolist() == [0, 2, 4]
    assert world.allreduce(np.float32(2), out=np.empty((), "f")) == 4
    for _ in range(2):  # the second time, the dtype is known
        misaligned = np.ndarray(1001, "f8", bytearray(8009), offset=1)
        misaligned[:] = np.arange(1001)
        assert_array_equal(world.allreduce(misaligned), 2 * np.arange(1001))
    fixed = read_only(np.full(2, 7)) if world.rank == 0 else np.zeros(2, int)
    assert world.broadcast(fixed).tolist() == [7, 7]


def test_pythons_own_buffers_need_no_numpy():
    done = script(
        2,
        """
        import array, ctypes, mmap, sys
        sys.modules["numpy"] = None
        import tutti
        world = tutti.init()
        assert world.allreduce(array.array("d", [0.5, world.rank])).tolist() == [1, 1]
        assert world.allreduce(array.array("h", [-world.rank]), "min")[0] == -1
        assert list(world.allreduce((ctypes.c_int * 2)(1, 2))) == [2, 4]
        assert world.allreduce(ctypes.c_double(1.5)).value == 3
        assert world.allgather(b"ab"[world.rank:][:1], bytearray(2)) == b"ab"
        assert world.allgather(b"x", mmap.mmap(-1, 2))[:] == b"xx"
        shared = memoryview(world.alloc(16)).cast("f")
        shared[3] = 2
        assert world.allreduce(shared)[3] == 4
        sys.stdout.write("right\\n")
        """,
    )
    assert done.stdout == "right\n" * 2


@needs("ml_dtypes")
@job(2)
def test_narrow_floats_of_ml_dtypes(world):
    import ml_dtypes

    for name in "bfloat16", "float8_e4m3fn", "float8_e5m2":
        inputs = [
            (np.arange(-9, 9) * 0.7 + rank).astype(getattr(ml_dtypes, name)) for rank in (0, 1)
        ]
        expected = (inputs[0].astype("f") + inputs[1].astype("f")).astype(name)
        for op in "sum", np.add:
            assert world.allreduce(inputs[world.rank].copy(), op).tobytes() == expected.tobytes()
    with pytest.raises(tutti.UnsupportedError, match="x holds float8_e4m3fnuz"):
        world.allreduce(np.ones(2, ml_dtypes.float8_e4m3fnuz))


@needs("jax")
@job(2)
def test_jax_arrays_are_inputs_only(world):
    import jax

    jax.config.update("jax_platforms", "cpu")
    for dtype in "float32", "int32", "bfloat16", "float8_e4m3fn", "float8_e5m2":
        x = jax.device_put(np.arange(4).astype(dtype))
        assert world.allreduce(x, out=np.empty(4, dtype)).tolist() == [0, 2, 4, 6]
        with pytest.raises(tutti.ArgumentError, match=r"x is read-only, like every JAX.*out="):
            world.allreduce(x)
        with pytest.raises(tutti.ArgumentError, match="out is read-only"):
            world.allreduce(np.ones(4, dtype), out=x)
        assert np.asarray(x).tolist() == [0, 1, 2, 3]
    still_being_computed = jax.numpy.ones((500, 500)) @ jax.numpy.ones((500, 500))
    assert (world.allreduce(still_being_computed, out=np.empty((500, 500), "f")) == 1000).all()
    x.delete()
    with pytest.raises(tutti.ArgumentError, match="x does not give access"):
        world.send(x, 0)


@needs("torch")
@job(2)
def test_torch_tensors(world):
    import torch

    for dtype in torch.float32, torch.int64, torch.bfloat16, torch.float8_e5m2:
        x = torch.arange(5).to(dtype)
        world.allreduce(x[1:4])
        assert x.float().tolist() == [0, 2, 4, 6, 4]
    assert world.allreduce(torch.tensor([2, 3 + world.rank]), np.multiply).tolist() == [4, 12]
    assert world.allreduce(torch.empty(0)).numel() == 0
    for move in torch.Tensor.share_memory_, lambda x: x.resize_(1 << 20), lambda x: x.resize_(1):
        request = world.allreduce(x := torch.ones(4), persistent=True)
        assert request.start().wait().tolist() == [2] * 4
        move(x)
        with pytest.raises(tutti.ArgumentError, match="x of request 0 has moved"):
            request.start()
    for x, why in [
        (torch.ones(2, 3).T, "x is in Fortran order"),
        (torch.ones(1).expand(3), "x is strided"),
        (torch.ones(2, requires_grad=True), "x does not give access.*detach"),
        (torch.ones(2, dtype=torch.cfloat).conj(), "x does not give access.*conj"),
        (torch.ones(1, dtype=torch.cfloat).conj().imag, "x does not give access.*negated"),
    ]:
        with pytest.raises(tutti.ArgumentError, match=why):
            world.allreduce(x)


@pytest.mark.parametrize("wrap", SOURCES)
@pytest.mark.parametrize(
    ("x", "why"),
    [
        (np.ones(12)[::2], "is strided"),
        (np.ones(6)[::-1], "is strided"),
        (np.ones((2, 4))[:, :3], "is strided"),
        (np.ones((2, 3), order="F"), "is in Fortran order"),
        (read_only(np.ones(6)), "is read-only"),
        (np.ones(6, np.dtype("f8").newbyteorder()), "is byte-swapped|does not give access"),
        (np.ones(6, [("a", ">i4", 2)]), "is byte-swapped|does not give access"),
        (np.ones(6, object), "holds references|does not give access"),
        (np.ones(6, [("a", "O")]), "holds references|does not give access"),
    ],
)
def test_an_array_that_cannot_be_served_is_refused_by_name(alone, wrap, x, why):
    good = alone.allreduce(np.ones(6))
    with pytest.raises(tutti.ArgumentError, match=f"^allreduce: x ({why})"):
        alone.allreduce(wrap(x))
    with pytest.raises(tutti.ArgumentError, match=f"^allreduce: out ({why})"):
        alone.allreduce(good, out=wrap(x))
    with pytest.raises(tutti.ArgumentError, match=f"^recv: x ({why})"):
        alone.recv(wrap(x), blocking=False)
    alone.barrier()


@job(2)
def test_a_wrong_argument_is_named_and_leaves_the_team_usable(world):
    x, two, three = np.ones(4), np.ones(2), np.ones(3)
    world.allreduce(x)
    rank, date = world.rank, np.zeros(2, "M8[s]")
    values = {
        "out has 3 elements, and needs 4": lambda: world.allreduce(x, out=three),
        "out has 4 elements, and needs 8": lambda: world.allgather(x, x),
        "out has 3 elements, and needs 2": lambda: world.reduce_scatter(x, out=three),
        "out holds int64, and x holds float64": lambda: world.allreduce(x, out=np.ones(4, "i8")),
        "out holds datetime64[ms], and x": lambda: world.alltoall(date, date.astype("M8[ms]")),
        "x has 3 elements, which 2 ranks cannot": lambda: world.alltoall(three),
        "x is read-only, and the call writes it; give out=": lambda: world.allreduce(b"ab"),
        "x is read-only": lambda: world.allreduce(OldDLPack(x)),
        "x is a masked array": lambda: world.allreduce(np.ma.ones(2)),
        "src and dst overlap": lambda: world.allreduce(x[:3], out=x[1:]),
        "op is 'total', which is none of sum": lambda: world.allreduce(x, "total"),
        "scale= go only together": lambda: world.allreduce(x, "scaled_sum"),
        'op="scaled_sum" and': lambda: world.allreduce(x, scale=2),
        "whole operands": lambda: world.allreduce(x, tutti.Reducer(np.add, shape=(3,))),
        "root is 2, which is not a rank": lambda: world.gather(x, root=2),
        "peer is -1, which is not a rank": lambda: world.recv(x, -1),
        "tag is 4294967296, which is out of range": lambda: world.send(x, 0, 1 << 32),
        "the tag -1": lambda: world.send(x, 0, -1),
        "counts has 1 entries, and the team has 2": lambda: world.allgatherv(two, x, [2]),
        "an entry of counts is -2, which is neg": lambda: world.allgatherv(two, x, [2, -2]),
        "out has 3 elements, and counts reach to 4": lambda: world.allgatherv(two, three, [2, 2]),
        "counts and offsets reach to 5": lambda: world.allgatherv(two, x, [2, 2], [0, 3]),
        f"x has 3 elements, and counts[{rank}] is 2": lambda: world.allgatherv(three, x, [2, 2]),
        "x has 4 elements, and counts reach to 2": lambda: world.alltoallv(x, two, [1, 1], [1, 1]),
        "out_counts reach to 4": lambda: world.alltoallv(x, two, [2, 2], [2, 2]),
        f"out has 3 elements, and counts[{rank}]": lambda: world.scatterv(
            x, three, [2, 2], root=rank
        ),
        "timeout is 0": lambda: world.barrier(timeout=0),
        "label has a null": lambda: world.barrier(label="a\0b"),
        "on_done= cannot be blocking": lambda: world.barrier(on_done=print, blocking=True),
        "stream= is for CUDA memory": lambda: world.allreduce(x, stream=0),
        "enqueue= is for CUDA memory": lambda: world.allreduce(x, enqueue=True),
        "enqueue= needs stream=": lambda: world.barrier(enqueue=True),
    }
    types = {
        "x must be an array with DLPack or the buffer protocol, not list": lambda: world.scan([1]),
        "out must be an array": lambda: world.gather(x, root=rank),
        "x must be an array": lambda: world.scatter(None, x, root=rank),
        "an output goes in out=": lambda: world.allreduce(x, x),
        "root must be an integer, not float": lambda: world.broadcast(x, 0.0),
        "peer must be an integer, not None": lambda: world.send(x, None),
        "counts must be a list of integers, not int": lambda: world.allgatherv(two, x, 2),
        "label must be a string": lambda: world.barrier(label=1),
        "timeout must be a number": lambda: world.barrier(timeout="1s"),
        "on_done must be a function": lambda: world.barrier(on_done=1),
        "stream must be a CUDA stream": lambda: world.barrier(stream="main"),
        "unexpected keyword argument 'async_op'": lambda: world.allreduce(x, async_op=True),
        "unexpected keyword argument 'root'": lambda: world.allreduce(x, root=0),
        "multiple values for argument 'x'": lambda: world.allreduce(x, x=x),
        "missing required argument 'out'": lambda: world.allgather(x),
        "at most 2 positional arguments (3 given)": lambda: world.allreduce(x, "sum", x),
    }
    meaningless = {
        "no meaning for the type float64": lambda: world.allreduce(x, "bxor"),
        "x holds datetime64[s], which only": lambda: world.allreduce(date),
        "x holds 'g'": lambda: world.allreduce((ctypes.c_longdouble * 2)()),
        "x holds 'w'": lambda: world.allreduce(array.array("u", "ab")),
    }
    for error, calls in [
        (tutti.ArgumentError, values),
        (TypeError, types),
        (tutti.UnsupportedError, meaningless),
    ]:
        for text, call in calls.items():
            with pytest.raises(error, match=re.escape(text)):
                call()
    assert world.allreduce(x).tolist() == [4] * 4


def shared_kilobytes():
    return int(re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@job(2)
def test_a_shared_array_lasts_as_long_as_any_view_of_it(world):
    before = shared_kilobytes()
    with world.split(0) as team:
        x = team.zeros((4096, 1024), "float32")
        assert x.shape == (4096, 1024) and not x.any() and isinstance(x.base, tutti.SharedBuffer)
        x += world.rank + 1
        assert (team.allreduce(x) == 3).all()
    row = x[7]
    del x
    gc.collect()
    assert world.allreduce(row).tolist() == [6] * 1024
    world.barrier()
    held = shared_kilobytes()
    del row
    assert held > before + 16_000 and shared_kilobytes() < held - 16_000


def test_the_shapes_and_errors_of_shared_arrays(alone):
    assert alone.zeros(3).tolist() == [0.0] * 3 and alone.zeros((), int).shape == ()
    assert alone.empty((0, 2)).shape == (0, 2) and alone.zeros(np.int64(2), "U2")[0] == ""
    assert (alone.alloc(10).nbytes, alone.alloc(0).device) == (10, "cpu")
    for call, error, text in [
        (lambda: alone.empty(2, object), tutti.ArgumentError, "cannot hold object"),
        (lambda: alone.empty((-1, -1)), tutti.ArgumentError, "negative length"),
        (lambda: alone.alloc(-1), tutti.ArgumentError, "negative"),
        (lambda: alone.empty(1, device="tpu"), tutti.ArgumentError, "tpu"),
        (lambda: alone.alloc(1 << 60), tutti.NoMemoryError, "cannot allocate"),
    ]:
        with pytest.raises(error, match=text):
            call()

"""Every call that moves data gives what a serial loop in NumPy gives."""

import functools
import gc
import sys

import numpy as np
import pytest
import tutti
from numpy.testing import assert_array_equal
from ranks import job

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
RECORD = np.dtype([("value", "f8"), ("where", "i4"), ("name", "S3")])
GUARD = 99


def data(rank, count, dtype="float32"):
    """Small whole numbers, which every type adds and multiplies exactly."""
    return np.random.default_rng([rank, count]).integers(0, 4, count).astype(dtype)


def everyones(world, count, dtype="float32"):
    return [data(rank, count, dtype) for rank in range(world.size)]


def blocking(method, *arguments, **keywords):
    return method(*arguments, **keywords)


def nonblocking(method, *arguments, **keywords):
    return method(*arguments, blocking=False, **keywords).wait()


def persistent(method, *arguments, **keywords):
    return method(*arguments, persistent=True, **keywords).start().wait()


def check_reductions(world, run, count):
    rank, size, inputs = world.rank, world.size, everyones(world, count)
    for method, expected in [
        (world.allreduce, sum(inputs)),
        (world.scan, sum(inputs[: rank + 1])),
        (world.exscan, sum(inputs[:rank]) if rank else None),
    ]:
        x, out = inputs[rank].copy(), np.full(count, GUARD, "float32")
        assert run(method, x, out=out) is (None if expected is None else out)
        assert_array_equal(x, inputs[rank])
        assert_array_equal(out, GUARD if expected is None else expected)
        assert run(method, x) is (None if expected is None else x)
        assert_array_equal(x, inputs[rank] if expected is None else expected)
    for root in range(size):
        x = inputs[rank].copy()
        assert run(world.reduce, x, "max", root) is (x if rank == root else None)
        assert_array_equal(x, np.max(inputs, 0) if rank == root else inputs[rank])
    blocks = everyones(world, size * count)
    out = run(world.reduce_scatter, blocks[rank], out=np.empty(count, "float32"))
    assert_array_equal(out, sum(blocks).reshape(size, count)[rank])


def check_moves(world, run, count, dtype):
    rank, size, root = world.rank, world.size, world.size - 1
    inputs = np.stack(everyones(world, count, dtype))
    blocks = np.stack(everyones(world, size * count, dtype)).reshape(size, size, count)
    x = inputs[rank].copy()
    assert run(world.broadcast, x, root) is x
    assert_array_equal(x, inputs[root])
    assert_array_equal(run(world.allgather, inputs[rank], np.zeros_like(inputs)), inputs)
    whole = np.zeros_like(inputs)
    whole[rank] = inputs[rank]
    assert_array_equal(run(world.allgather, whole[rank], whole), inputs)
    assert_array_equal(run(world.alltoall, blocks[rank], np.zeros_like(inputs)), blocks[:, rank])
    assert_array_equal(run(world.alltoall, blocks[rank].copy()), blocks[:, rank])
    gathered = run(
        world.gather, inputs[rank], np.zeros_like(inputs) if rank == root else None, root
    )
    assert_array_equal(gathered, inputs if rank == root else None)
    part = run(world.scatter, inputs if rank == root else None, np.zeros_like(x), root=root)
    assert_array_equal(part, inputs[rank])


def check_varying(world, run, dtype):
    rank, size, root = world.rank, world.size, 1
    counts = [(3 * one) % 5 for one in range(size)]
    offsets = [6 * one for one in reversed(range(size))]
    inputs = [data(one, counts[one], dtype) for one in range(size)]
    packed, spread = np.concatenate(inputs), np.full(6 * size, GUARD, dtype)
    blank = spread.copy()
    for block, offset in zip(inputs, offsets, strict=True):
        spread[offset : offset + len(block)] = block
    mine = inputs[rank]
    assert_array_equal(run(world.allgatherv, mine, np.zeros_like(packed), counts), packed)
    assert_array_equal(run(world.allgatherv, mine, blank.copy(), np.array(counts), offsets), spread)
    if rank == root:
        assert_array_equal(run(world.gatherv, mine, blank.copy(), counts, offsets, root), spread)
        part = run(world.scatterv, spread, np.zeros_like(mine), counts, offsets, root)
    else:
        assert run(world.gatherv, mine, root=root) is None
        part = run(world.scatterv, out=np.zeros_like(mine), root=root)
    assert_array_equal(part, mine)

    def block(sender, receiver):
        return data(sender * size + receiver, (sender + 2 * receiver) % 4, dtype)

    sent, due = [block(rank, one) for one in range(size)], [block(one, rank) for one in range(size)]
    out = run(
        world.alltoallv,
        np.concatenate(sent),
        blank.copy(),
        map(len, sent),
        map(len, due),
        out_offsets=offsets,
    )
    for one, offset in zip(due, offsets, strict=True):
        blank[offset : offset + len(one)] = one
    assert_array_equal(out, blank)
    vectors = everyones(world, len(packed), dtype)
    out = run(world.reduce_scatterv, vectors[rank], counts, "min", out=np.zeros_like(mine))
    assert_array_equal(out, np.split(np.min(vectors, 0), np.cumsum(counts))[rank])


def check_messages(world, run):
    if world.rank:
        assert run(world.send, data(world.rank, 7), 0, tag=5) is None
        run(world.send, bytes([world.rank]), peer=0)
        return
    x, senders = np.empty(7, "float32"), []
    for _ in range(1, world.size):
        senders.append(run(world.recv, x, tag=5))
        assert_array_equal(x, data(senders[-1], 7))
        assert run(world.recv, byte := bytearray(1), senders[-1]) == senders[-1] == byte[0]
    assert sorted(senders) == list(range(1, world.size))


def check_every_call(world):
    for run in blocking, nonblocking, persistent:
        for count in 0, 1, 37, 40_000:
            check_reductions(world, run, count)
            check_moves(world, run, count, "float32")
        for dtype in "complex128", "longdouble", "datetime64[s]", "U2":
            check_moves(world, run, 5, dtype)
        for dtype in "int8", "float64":
            check_varying(world, run, dtype)
        check_messages(world, run)
        assert run(world.barrier) is None


@job(3)
def test_every_call_in_every_mode(world):
    check_every_call(world)


@job(2, hosts=2)
def test_every_call_between_hosts(world):
    check_every_call(world)
    assert not world.last_algorithm().startswith("shm/")


@job(3)
def test_every_op_on_every_type(world):
    arithmetic = {"sum": np.add, "prod": np.multiply}
    order = {"min": np.minimum, "max": np.maximum}
    logic = {"land": np.logical_and, "lor": np.logical_or, "lxor": np.logical_xor}
    bits = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
    for dtypes, ops in [
        ([*INTEGERS, "longlong", "bool"], arithmetic | order | logic | bits),
        (FLOATS, arithmetic | order),
        (["complex64", "complex128"], arithmetic),
    ]:
        for dtype in dtypes:
            inputs = [x - 2 if "int" in dtype else x for x in everyones(world, 50, dtype)]
            for name, function in ops.items():
                if dtype == "bool" and name in bits:
                    continue
                expected = functools.reduce(function, inputs).astype(dtype)
                for op in name, "".join(name), getattr(tutti, name.upper()):
                    assert_array_equal(world.allreduce(inputs[world.rank].copy(), op), expected)
    assert world.allreduce(np.array(world.rank * 2.0), "avg") == 2
    assert world.allreduce(np.array(8.0), "scaled_sum", scale=2.0**-world.rank) == 14


@job(3)
def test_a_reproducible_sum_has_the_bits_of_a_loop(world):
    inputs = [np.random.default_rng(rank).normal(size=100_000).astype("f") for rank in range(3)]
    assert_array_equal(world.allreduce(inputs[world.rank].copy(), reproducible=True), sum(inputs))
    team = world.split(0)
    world.barrier()
    with pytest.raises(tutti.MismatchError):  # so the flag does reach the library
        team.allreduce(inputs[0], reproducible=world.rank == 0)
    world.barrier()


def noise(size, count=1 << 16):
    return [np.random.default_rng(rank).normal(size=count).astype("f") for rank in range(size)]


@job(4, hosts=2)
def test_either_order_for_a_call_or_a_team(world):
    a, b, c, d = inputs = noise(4)
    serial, tree, mine = a + b + c + d, (a + b) + (c + d), inputs[world.rank]
    assert not np.array_equal(serial, tree)
    for order, bits, other, other_bits in (True, serial, "tree", tree), ("tree", tree, 1, serial):
        world.set(reproducible=order)
        assert_array_equal(world.allreduce(mine.copy()), bits)
        assert_array_equal(world.split(0).allreduce(mine.copy(), reproducible=False), bits)
        assert_array_equal(world.allreduce(mine.copy(), reproducible=other), other_bits)
        request = world.allreduce(mine.copy(), np.add, reproducible=other, blocking=False)
        assert_array_equal(request.wait(), other_bits)


@job(2, hosts=2)
def test_compression_for_a_call_or_a_team(world):
    inputs = noise(2)
    exact, mine, results = sum(inputs), inputs[world.rank], set()
    for name, bound in ("bfloat16", 0.05), ("int8", 0.1), ("mxfp8", 0.8):
        got = world.allreduce(mine.copy(), compression=name)
        assert world.last_algorithm().endswith("/compressed")
        assert 0 < abs(got - exact).max() < bound
        results.add(got.tobytes())
        request = world.allreduce(mine.copy(), compression=name, persistent=True)
        assert_array_equal(request.start().wait(), got)
        world.set(compression=name)
        assert_array_equal(world.split(0).allreduce(mine.copy(), compression=None), got)
        assert_array_equal(world.allreduce(mine.copy(), compression="none"), exact)
        assert_array_equal(world.allreduce(mine.copy(), reproducible=True), exact)
        assert_array_equal(world.allreduce(np.arange(1 << 16)), 2 * np.arange(1 << 16))
        world.set(compression="none")
        assert_array_equal(world.allreduce(mine.copy()), exact)
    assert len(results) == 3


@job(1)
def test_a_bad_order_or_compression_is_named(world):
    x = np.ones(4, "f")
    for name, value in ("reproducible", "Trees"), ("compression", "int4"), ("compression", 8):
        with pytest.raises(tutti.ArgumentError, match=f"allreduce: {name} is {value!r}, which"):
            world.allreduce(x, **{name: value})
        with pytest.raises(tutti.ArgumentError, match=f"{name.upper()}={value} .*expected"):
            world.set(**{name: value})
    for words, call in {
        "int8 .*float64": lambda: world.allreduce(np.ones(4), compression="int8"),
        "int8 .*max": lambda: world.allreduce(x, "max", compression="int8"),
        "int8 .*TREE": lambda: world.allreduce(x, compression="int8", reproducible="tree"),
        "scan has no": lambda: world.scan(x, reproducible="tree"),
    }.items():
        with pytest.raises(tutti.UnsupportedError, match=words):
            call()
    with pytest.raises(TypeError, match="compression"):
        world.broadcast(x, compression="int8")


@job(3)
def test_functions_as_ops(world):
    rank, size = world.rank, world.size
    for run in blocking, nonblocking, persistent:
        inputs = everyones(world, 30_000, "int64")
        assert_array_equal(run(world.allreduce, inputs[rank].copy(), np.gcd), np.gcd.reduce(inputs))
        assert_array_equal(run(world.scan, inputs[rank].copy(), lambda left, _: left), inputs[0])

        product = tutti.Reducer(np.matmul, shape=(2, 2))
        matrices = [x.reshape(size, 5, 2, 2) for x in everyones(world, size * 20, "float64")]
        expected = functools.reduce(np.matmul, matrices)
        assert_array_equal(run(world.allreduce, matrices[rank].copy(), product), expected)
        out = run(world.reduce_scatterv, matrices[rank], [20] * size, product, out=np.empty(20))
        assert_array_equal(out, expected[rank].ravel())

        def larger(left, right):
            return np.where(right["value"] > left["value"], right, left)

        x = np.array([(rank % 2, rank, b"abc"), (-rank, rank, b"de")], RECORD)
        run(world.allreduce, x, tutti.Reducer(larger, commutative=True))
        assert x.tolist() == [(1, 1, b"abc"), (0, 0, b"de")]


@job(3)
def test_an_op_that_raises_on_one_rank_fails_the_call_on_all(world):
    def add(left, right):
        if world.rank == 1:
            raise ZeroDivisionError("mine")
        return left + right

    for run in (blocking, nonblocking, persistent) * 3:
        for count in 1, 300_000:
            with world.split(0) as team:
                own = world.rank == 1
                with pytest.raises(ZeroDivisionError if own else tutti.AbortedError, match="mine"):
                    team.barrier()
                    run(team.allreduce, np.ones(count), add)
                world.barrier()


def check_dtypes_are_compared(world):
    pair = [("a", "i4"), ("b", "i4")]
    for run in blocking, nonblocking, persistent:
        run(world.allreduce, np.zeros(2, RECORD), lambda left, _: left)
        for dtypes in ("i8", "f8"), ("i8", "M8[s]"), ("M8[s]", "M8[ms]"), (pair, pair[::-1]):
            with world.split(0) as team:
                world.barrier()
                with pytest.raises(tutti.MismatchError):
                    run(team.reduce, np.zeros(2, dtypes[world.rank]), lambda left, _: left)
                world.barrier()


@job(2)
def test_an_op_on_dtypes_that_differ_is_a_mismatch(world):
    check_dtypes_are_compared(world)


@job(2, hosts=2)
def test_an_op_on_dtypes_that_differ_is_a_mismatch_between_hosts(world):
    check_dtypes_are_compared(world)


@job(2)
def test_an_op_with_a_wrong_result_is_an_error(world):
    for op, error in [
        (lambda left, right: left.sum(), "op returned the shape"),
        (lambda left, right: left / 2, "Cannot cast"),
        (lambda left, right: world.barrier(), "cannot call Tutti"),
    ]:
        with world.split(0) as team:
            with pytest.raises(tutti.AbortedError, match=error):
                team.allreduce(np.ones(4, "int32"), op)
            assert isinstance(team.error, tutti.AbortedError)
            world.barrier()


@job(2)
def test_pythons_own_functions_are_ops_and_fields_go_by_name(world):
    for function, expected in (sum, [1, 9]), (min, [0, 4]), (max, [1, 5]):
        for op in function, tutti.Reducer(function):
            assert world.allreduce(np.array([world.rank, 5 - world.rank]), op).tolist() == expected

    def add(left, right):
        return np.rec.fromarrays([left[name] + right[name] for name in "ba"], names=names)

    x, names = np.array([(1, 10)], [("a", "f8"), ("b", "f8")]), "b,a"
    assert world.allreduce(x, add).tolist() == [(2, 20)]
    names = "b,c"
    with world.split(0) as team:
        world.barrier()
        with pytest.raises(tutti.AbortedError, match="the fields"):
            team.allreduce(x, add)
        world.barrier()


def test_calls_keep_no_references(alone):
    x, out, buffer, counts = np.ones(4), np.ones(4), bytearray(8), [4]
    watched = x, out, buffer, counts, alone, np.add, x.dtype, tutti.Request

    def calls():
        for run in blocking, nonblocking, persistent:
            run(alone.allreduce, x, out=out)
            run(alone.allreduce, x, np.add, label="text")
            run(alone.allgatherv, x, out, counts)
            run(alone.broadcast, buffer)
            with pytest.raises(tutti.ArgumentError):
                run(alone.allreduce, x, out=buffer)
            with pytest.raises(tutti.UnsupportedError):
                run(alone.allreduce, x, "band", out=out)
        alone.split(0, blocking=False).wait()
        gc.collect(0)

    def count_blocks():
        gc.collect()
        sys._clear_type_cache()
        return sys.getallocatedblocks()

    calls()
    blocks, references = count_blocks(), list(map(sys.getrefcount, watched))
    for _ in range(300):
        calls()
    assert count_blocks() < blocks + 150
    assert list(map(sys.getrefcount, watched)) == references

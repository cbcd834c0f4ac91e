"""CUDA arrays, with two processes on one GPU. A slow kernel before each call shows whether it waits
for the right stream."""

import functools
import gc
import importlib.util
import weakref

import numpy as np
import pytest
import tutti
from ranks import eventually, job, script

COUNT = 100_000


@functools.cache
def has_gpu():
    import ctypes

    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return (
        not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0
    )


def needs(*modules):
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    reason = f"there is no {missing[0] if has_gpu() and missing else 'GPU'}"
    return pytest.mark.skipif(bool(missing) or not has_gpu(), reason=reason)


def fill_late(x, value):
    """On CuPy's current stream, after about 50 ms."""
    import cupy

    code = """extern "C" __global__ void fill(float *x, int count, float value) {
        for (long long start = clock64(); clock64() - start < 100000000;);
        for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = value;
    }"""
    cupy.RawKernel(code, "fill")((1,), (256,), (x, np.int32(x.size), np.float32(value)))


def everywhere(x, value):
    return bool((x == value).all())


@needs("cupy")
@job(2)
def test_cupy_arrays_in_every_call(world):
    import cupy

    rank, peer = world.rank, 1 - world.rank
    for dtype in "int32", "float16", "float32", "complex128":
        for count in 2, 3_000_000:
            inputs = [
                np.random.default_rng(one).integers(0, 9, count).astype(dtype) for one in (0, 1)
            ]
            x, half = cupy.asarray(inputs[rank]), count // 2

            def check(got, expected):
                np.testing.assert_array_equal(got.get(), expected)

            check(world.allreduce(x.copy()), sum(inputs))
            assert world.last_algorithm().startswith(("cuda/", "nccl/"))
            check(world.allreduce(x, out=cupy.empty_like(x), blocking=False).wait(), sum(inputs))
            check(world.broadcast(x.copy(), 1), inputs[1])
            check(world.allgather(x, cupy.empty(2 * count, dtype)), np.concatenate(inputs))
            mine = slice(rank * half, (rank + 1) * half)
            check(world.reduce_scatter(x, out=cupy.empty(half, dtype)), sum(inputs)[mine])
            out = world.alltoallv(x, cupy.empty_like(x), [half] * 2, [half] * 2)
            check(out, np.concatenate([one[mine] for one in inputs]))
            with world.send(x, peer, blocking=False):
                assert world.recv(out, peer) == peer
            check(out, inputs[peer])
    x = cupy.ones((4, 4))
    for call, error, text in [
        (lambda: world.allreduce(x[:, 0]), tutti.ArgumentError, "x is strided"),
        (lambda: world.allreduce(x.T), tutti.ArgumentError, "x is in Fortran order"),
        (lambda: world.allreduce(x, out=x.get()), tutti.ArgumentError, "x is CUDA memory and out"),
        (lambda: world.allreduce(x, np.add), tutti.UnsupportedError, "custom reducer"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert world.allreduce(cupy.empty(0)).size == 0


@needs("cupy")
@job(2)
def test_a_call_follows_the_current_stream_or_the_given_one(world):
    import cupy

    x, out = cupy.zeros(COUNT, "f"), cupy.zeros(COUNT, "f")
    current, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    stored = world.allreduce(x, out=out, persistent=True)
    enqueued = world.allreduce(x, out=out, persistent=True, enqueue=True)

    def on_the_other_stream():
        world.allreduce(x, out=out, stream=other, enqueue=True)
        cupy.cuda.get_current_stream().wait_event(other.record())

    calls = [
        lambda: world.allreduce(x, out=out),
        lambda: world.allreduce(x, out=out, blocking=False).wait(),
        lambda: world.allreduce(x, out=out, stream=other.ptr),
        lambda: world.allreduce(x, out=out, stream=0),
        lambda: world.allreduce(x, out=out, enqueue=True),
        on_the_other_stream,
        lambda: stored.start().wait(),
        enqueued.start,
    ]
    for stream in current, cupy.cuda.Stream.null:
        cupy.cuda.Device().synchronize()
        with stream:
            for step, call in enumerate(calls * 2, 1):
                fill_late(x, step + world.rank)
                call()
                assert everywhere(out, 2 * step + 1), (stream, step)
                if call == enqueued.start:
                    enqueued.wait()


@needs("cupy")
@job(2)
def test_an_enqueued_call_returns_at_once_and_keeps_its_arrays(world):
    import cupy

    side, out = world.split(0), cupy.zeros(COUNT, "f")
    world.allreduce(cupy.ones(COUNT, "f"), out=out, enqueue=True)
    assert everywhere(out, 2)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.full(COUNT, 4, "f")
        alive = weakref.ref(x)
        if world.rank == 1:
            side.barrier()
        assert world.allreduce(x, out=out, enqueue=True) is out
        del x
        if world.rank == 0:
            assert alive() is not None and not stream.done
            side.barrier()
        assert everywhere(out, 8)
    eventually(lambda: world.progress() or alive() is None)


@needs("cupy")
@job(2)
def test_a_captured_call_runs_at_each_replay(world):
    import cupy

    x = cupy.ones(COUNT, "f")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        world.allreduce(x, enqueue=True)
        stream.begin_capture()
        world.allreduce(x, enqueue=True)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch(stream)
        assert everywhere(x, 16)
    world.barrier()


@needs("cupy")
@job(2)
def test_a_shared_cupy_array_outlives_its_team(world):
    import cupy

    with world.split(0) as team:
        x = team.zeros((1000, 1000), "float32", device="cuda")
        assert isinstance(x, cupy.ndarray) and not x.any()
        x += world.rank + 1
        assert everywhere(team.allreduce(x), 3)
    row = x[7]
    del x
    gc.collect()
    assert everywhere(world.allreduce(row), 6)
    buffer = world.alloc(64, device="cuda")
    assert cupy.asarray(buffer).shape == (64,)
    with pytest.raises(tutti.ArgumentError, match=r"x does not give access.*cupy\.asarray"):
        world.broadcast(buffer)
    world.barrier()


@needs("cupy", "jax")
@job(2)
def test_jax_arrays_on_the_gpu(world):
    import os

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import cupy
    import jax

    def slowly(x):
        return jax.lax.fori_loop(0, 200, lambda _, x: x @ x / len(x), x)

    out = cupy.zeros((2048, 2048), "f")
    for step, stream in enumerate([cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)] * 2):
        with stream:
            x = jax.jit(slowly)(jax.numpy.ones(out.shape)) + step
            assert x.device.platform == "gpu"
            assert everywhere(world.allreduce(x, out=out), 2 + 2 * step)
    with pytest.raises(tutti.ArgumentError, match="x is read-only, like every JAX array"):
        world.allreduce(x)


@needs("torch")
@job(2)
def test_torch_tensors_follow_torchs_stream(world):
    import torch

    x = torch.zeros(COUNT, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 7):
            torch.cuda._sleep(100_000_000)
            x.fill_(step)
            assert everywhere(world.allreduce(x, enqueue=step % 2), 2 * step)
    assert everywhere(world.allreduce(torch.ones(4).pin_memory()), 2)


@needs("cupy")
def test_a_device_chosen_before_init_and_an_exit_with_calls_enqueued():
    text = """
        import ctypes, sys, threading, cupy, tutti
        cupy.cuda.Device(0).use()
        x = cupy.ones(1000)

        def context():
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(found := ctypes.c_void_p()))
            return found.value

        seen, join = [], tutti._C.join
        tutti._C.join = lambda *arguments: seen.append(context()) or join(*arguments)
        world = tutti.init()
        assert seen == [context()] != [None]
        for _ in range(20):
            world.allreduce(x, enqueue=True)
        sys.stdout.write(f"{int(x[0])}\\n")
        """
    assert script(2, text).stdout == f"{1 << 20}\n" * 2

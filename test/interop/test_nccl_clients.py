"""Unchanged clients of NCCL on the drop-in, with all their processes on one GPU."""

import importlib.util
import re
import socket
import sys
import time
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "nccl"
TORCH_PARTS = "reductions", "movements", "messages", "subgroups", "training", "graph"


def needs(module):
    lacking = "GPU" if not Path("/dev/nvidiactl").exists() else None
    lacking = lacking or (None if importlib.util.find_spec(module) else module)
    return pytest.mark.skipif(bool(lacking), reason=f"there is no {lacking}")


def served_by_tutti(done):
    return [
        int(count)
        for count in re.findall(r"(\d+) served by Tutti's kernels, 0 by NCCL", done.stderr)
    ]


def torchrun(shell, size, program, *arguments, **keywords):
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return shell.tutti("nccl", *launcher, *rendezvous, PROGRAMS / program, *arguments, **keywords)


@needs("torch")
@pytest.mark.parametrize("init", ["eager", "lazy"])
@pytest.mark.parametrize("size", [2, 4])
def test_pytorch_matches_a_single_process(shell, size, init):
    done = torchrun(shell, size, "with_torch.py", init)
    assert set(re.findall(r"(\w+) matched on rank (\d)", done.stdout)) == {
        (part, str(rank)) for part in TORCH_PARTS for rank in range(size)
    }
    (count,) = served_by_tutti(done)
    assert count > 50


@needs("torch")
@pytest.mark.parametrize("size", [2, 4])
def test_a_skipped_step_ends_a_pytorch_job_and_is_named(shell, size):
    done = torchrun(shell, size, "skipping_torch.py", status=1)
    seconds = time.time() - float(done.stdout)
    print(f"the job ended after {seconds:.1f} s", done.stderr)
    assert seconds < 5
    words = f"rank {size - 1}", "allreduce(1 x float32", "allreduce(1010 x float32"
    assert any(all(word in line for word in words) for line in done.stderr.splitlines())


@needs("cupy")
@pytest.mark.parametrize("size", [2, 4])
def test_every_call_of_cupy(shell, size):
    done = shell.tutti("nccl", sys.executable, PROGRAMS / "with_cupy.py", size)
    spawned, driving = served_by_tutti(done)
    assert (spawned, driving) == (9 * 4 * 3 + 2 * 5, size)


@needs("jax")
def test_jax(shell):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    job = "tutti", "run", "--no-bind", "-n", 2, sys.executable, PROGRAMS / "with_jax.py", port
    done = shell.tutti("nccl", *job, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    (count,) = served_by_tutti(done)
    assert count >= 4

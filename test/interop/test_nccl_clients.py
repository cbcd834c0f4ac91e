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
# A rank's variables. All but the first pretend that it has a GPU of its own, and so reach NVIDIA's
# NCCL, which takes ranks on one GPU only if they seem to be on different hosts.
OWN_GPU = (
    "TUTTI_GPU_ID=$RANK NCCL_HOSTID=$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0"
)
LAYOUTS = {"shared": "", "gpus": OWN_GPU, "hosts": f"{OWN_GPU} TUTTI_HOST_ID=$RANK"}
JOBS = (2, "shared"), (4, "shared"), (2, "gpus"), (2, "hosts")


def needs(module):
    lacking = "GPU" if not Path("/dev/nvidiactl").exists() else None
    lacking = lacking or (None if importlib.util.find_spec(module) else module)
    return pytest.mark.skipif(bool(lacking), reason=f"there is no {lacking}")


def reports(done):
    """Of each, the calls that Tutti's kernels and that NCCL served."""
    found = re.findall(r"(\d+) served by Tutti's kernels, (\d+) by NCCL", done.stderr)
    return [(int(by_tutti), int(by_nccl)) for by_tutti, by_nccl in found]


def torchrun(shell, size, layout, program, *arguments, **keywords):
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    wrapper = "--no-python", "sh", "-c", f'{LAYOUTS[layout]} exec "$@"', "sh"
    rank = sys.executable, PROGRAMS / program, *arguments
    return shell.tutti("nccl", *launcher, *rendezvous, *wrapper, *rank, **keywords)


@needs("torch")
@pytest.mark.parametrize("init", ["eager", "lazy"])
@pytest.mark.parametrize(("size", "layout"), JOBS)
def test_pytorch_matches_a_single_process(shell, size, layout, init):
    done = torchrun(shell, size, layout, "with_torch.py", init)
    assert set(re.findall(r"(\w+) matched on rank (\d)", done.stdout)) == {
        (part, str(rank)) for part in TORCH_PARTS for rank in range(size)
    }
    ((by_tutti, by_nccl),) = reports(done)
    assert (by_tutti > 10, by_nccl > 0) == (layout != "hosts", layout != "shared")


@needs("torch")
@pytest.mark.parametrize(("size", "layout"), JOBS)
def test_a_skipped_step_ends_a_pytorch_job_and_is_named(shell, size, layout):
    done = torchrun(shell, size, layout, "skipping_torch.py", status=1)
    seconds = time.time() - float(done.stdout)
    print(f"the job ended after {seconds:.1f} s", done.stderr)
    assert seconds < 5
    words = f"rank {size - 1}", "allreduce(1 x float32", "allreduce(1010 x float32"
    assert any(all(word in line for word in words) for line in done.stderr.splitlines())


@needs("cupy")
@pytest.mark.parametrize("size", [2, 4])
def test_every_call_of_cupy(shell, size):
    done = shell.tutti("nccl", sys.executable, PROGRAMS / "with_cupy.py", size)
    reductions, movements = 9 * 4 * 3, 2 * 5
    assert reports(done) == [(reductions + movements, 0), (size, 0)]


@needs("jax")
def test_jax(shell):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    job = "tutti", "run", "--no-bind", "-n", 2, sys.executable, PROGRAMS / "with_jax.py", port
    done = shell.tutti("nccl", *job, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    ((by_tutti, by_nccl),) = reports(done)
    assert by_tutti >= 4 and by_nccl == 0

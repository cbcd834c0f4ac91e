"""CUDA buffers in MPI's collectives: on the GPU if there is one, and else on the stand-in device."""

import json
import shutil
from pathlib import Path

import mpis
import pytest
from mpis import report, under

mpi = mpis.mpi


@pytest.fixture
def cuda_flags(request, shell):
    if not shutil.which("nvcc"):
        pytest.skip("it needs the CUDA Toolkit")
    toolkit = Path(shutil.which("nvcc")).resolve().parent.parent
    headers = f"-isystem{toolkit}/include"
    if Path("/dev/nvidiactl").exists():
        return headers, f"-L{toolkit}/lib64", "-lcudart_static", "-ldl", "-lrt"
    stand_in = request.getfixturevalue("build").folder / "test/support/cuda/.libs"
    if not (stand_in / "tutti").exists():
        pytest.skip("the build has no stand-in device")
    # Ranks that are not forks of one process cannot map each other's memory, so no GPUs are peers.
    shell.environment |= {"LD_LIBRARY_PATH": str(stand_in), "STAND_IN_DEVICES": "abcd"}
    shell.environment["TUTTI_TEAM_LIBS"] = "^nccl"
    return headers, f"{stand_in}/libcuda.so.1"


@under("debian", "mpich")
def test_buffers_may_be_on_the_device_on_any_of_the_ranks(mpi, shell, cuda_flags):
    done = mpi.run(
        mpi.compile("cuda.c", *cuda_flags), env={"MPI_TUTTI_DUMP": "1"}, DUMP_DIR="dumps"
    )
    served, left = report(done)
    assert f"{served} to serve, {left} to leave" in done.stdout
    entries = json.loads(next(shell.folder.glob("dumps/*rank0.json")).read_text())["entries"]
    on_device = [entry["call"] for entry in entries if "CUDA memory" in entry.get("call", "")]
    # In each of three forms: two large sums and a large gather, with all buffers on the device. A
    # sum in place has no other input, so it is there when the inputs are on the host too.
    large = [call for call in on_device if "100000" in call or "00000 bytes" in call]
    assert len(large) == 3 * 3 + 3, on_device
    assert "allreduce(6 x int32, sum, CUDA memory)" in on_device

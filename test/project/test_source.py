"""What configure makes of its options."""

import re
import shutil

import pytest

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--with-ucx=/nonexistent", "libucx-dev"),
        ("--with-hwloc=/nonexistent", "libhwloc-dev"),
        ("--with-cuda=/nonexistent", "nvidia-cuda-toolkit"),
        ("--with-mpi=/nonexistent", "no /nonexistent/include/mpi.h"),
        ("--with-team-libs=shm,verbs", "verbs"),
        pytest.param("--with-cuda-arch=30,90", "cannot build for sm_30", marks=needs_nvcc),
    ],
)
def test_configure_names_what_is_missing(shell, source, option, named):
    assert named in shell.run(source / "configure", option, status=1).stderr


@needs_nvcc
def test_configure_names_nvtx_if_the_toolkit_lacks_it(shell, source):
    (shell.folder / "nvtx3").mkdir()
    (shell.folder / "nvtx3/nvToolsExt.h").write_text("#include <absent.h>\n")
    options = "--with-cuda", f"CPPFLAGS=-I{shell.folder}"
    assert "cuda-nvtx-dev" in shell.run(source / "configure", *options, status=1).stderr


def test_configure_takes_one_mpi_of_each_abi(shell, source, peer):
    option = f"--with-mpi={peer('openmpi')},{peer('mpich')},{peer('intelmpi')}"
    said = shell.run(source / "configure", option, status=1).stderr
    assert re.search("MPICH 5.* and Intel MPI .* have the same ABI", said)


@needs_nvcc
def test_nvcc_and_its_flags_add_to_the_command_at_configure_and_at_make_time(shell, source, peer):
    ucx = peer("openmpi")
    summary = shell.run(source / "configure", f"--with-ucx={ucx}", "NVCCFLAGS=-ccbin g++").stdout
    assert f"in {ucx}/lib" in summary and "PTX" in summary
    assert shell.run("nvcc", "--list-gpu-code").stdout.split()[0][3:] in summary.split("for sm")[1]
    for variables, expected in [
        ((), "-ccbin g++"),
        (("NVCC=other", "NVCCFLAGS=-Imore"), "other .*-Imore"),
    ]:
        command = shell.run("make", "-n", "src/utils/cuda/kernels/work.lo", *variables).stdout
        assert re.search(expected.replace("+", r"\+"), command)
        assert f"-I{source}/src" in command and f"{ucx}/include" in command

"""The drop-in's file, and `tutti nccl`. What its calls do is in test/gpu/drop_in."""

import json
import re
import signal
import sys
from fnmatch import fnmatchcase

import pytest

# Calls each function that the arguments name, in a group and with nothing but zeros.
CALL_EACH = """
import ctypes, json, sys
nccl = ctypes.CDLL("libnccl.so.2")
nccl.ncclGetLastError.restype = ctypes.c_char_p
answers = {}
for name in sys.argv[1:]:
    nccl.ncclGroupStart()
    result = nccl[name](*[None] * 12)
    answers[name] = result, nccl.ncclGetLastError(None).decode()
    while nccl.ncclGroupEnd() == 0:
        pass
print(json.dumps(answers))
"""
MAKE_ONE_RANK = """
import ctypes
nccl = ctypes.CDLL("libnccl.so.2")
nccl.ncclGetLastError.restype = ctypes.c_char_p
comm = ctypes.c_void_p()
print(nccl.ncclCommInitAll(ctypes.byref(comm), 1, None), nccl.ncclGetLastError(None).decode())
"""
SILENT = "served nothing on this host"


@pytest.fixture
def drop_in(shell):
    path = shell.prefix / "lib/tutti/nccl/libnccl.so.2"
    if not path.exists():
        pytest.skip("this build has no drop-in for NCCL")
    return path.resolve()


@pytest.fixture
def real(drop_in, build):
    return build.variable("NCCL_LIBRARY")[0]


def names_in(shell, library):
    listed = shell.run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout
    return set(listed.split()) - {"__bss_start", "_edata", "_end"}


def test_it_has_every_name_of_the_real_library_and_shadows_nothing(shell, drop_in, real):
    own, theirs = names_in(shell, drop_in), names_in(shell, real)
    assert {"ncclAllReduce", "pncclAllReduce"} <= theirs and "tutti_nccl_drop_in" not in theirs
    assert theirs - own == set()
    assert {name for name in own if not re.match("p?nccl[A-Z]", name)} == {"tutti_nccl_drop_in"}
    dynamic = shell.run("readelf", "-d", drop_in).stdout
    assert "soname: [libnccl.so.2]" in dynamic and "libcuda" not in dynamic
    assert {path.parent for path in shell.prefix.rglob("libnccl*")} == {drop_in.parent}


def test_it_reports_the_real_librarys_version(shell, drop_in, real):
    ask = "import ctypes as c, sys; c.CDLL(sys.argv[1]).ncclGetVersion(c.byref(v := c.c_int())); print(v)"
    own, theirs = (shell.run(sys.executable, "-c", ask, one).stdout for one in (drop_in, real))
    assert own == theirs != "c_int(0)\n"


def test_the_functions_that_refuse_are_those_that_the_manual_lists(shell, drop_in, source):
    names = sorted(name for name in names_in(shell, drop_in) if name.startswith("nccl"))
    answers = json.loads(shell.tutti("nccl", sys.executable, "-c", CALL_EACH, *names).stdout)
    section = (source / "docs/nccl.md").read_text().split("### Not supported")[1].split("\n## ")[0]
    patterns = re.findall(r"`(nccl[\w*]+)`", section)
    listed = {name for name in names if any(fnmatchcase(name, one) for one in patterns)}
    assert {name for name in names if f"{name} is not supported" in answers[name][1]} == listed
    for name in listed:
        result, message = answers[name]
        assert "function of that name" not in message
        assert result == 5 or re.match("ncclTeam|ncclLLA2ACalcSlots", name), name
    if "ncclDevCommCreate" in names:
        assert answers["ncclDevCommCreate"][1].endswith("lacks NCCL's device API")


def test_without_a_gpu_a_communicator_is_refused_with_the_reason(shell, drop_in):
    done = shell.tutti(
        "nccl", sys.executable, "-c", MAKE_ONE_RANK, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert re.match("1 ncclCommInitAll: .*(NVIDIA driver|cannot find a GPU)", done.stdout)
    assert "0 served by Tutti's kernels, 0 by NCCL" in done.stderr and SILENT not in done.stderr


@pytest.mark.parametrize(
    ("variable", "choices"),
    [("NCCL_TUTTI_ON_FAILURE", "exit or return"), ("NCCL_TUTTI_REPORT", "1 or 0")],
)
def test_a_wrong_setting_is_named(shell, drop_in, variable, choices):
    def answer(value):
        settings = {"LD_PRELOAD": str(drop_in), "CUDA_VISIBLE_DEVICES": "", variable: value}
        return shell.run(sys.executable, "-c", MAKE_ONE_RANK, env=settings).stdout

    assert answer("maybe") == f'5 ncclCommInitAll: {variable} is "maybe", and must be {choices}\n'
    assert variable not in answer(f'"{choices.split()[-1].upper()}"\r')


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "{}"),
        ("libutil.so.1", "libutil.so.1:{}"),
        ("libutil.so.1 /none/libnccl.so.2", "libutil.so.1 {}:/none/libnccl.so.2"),
    ],
)
def test_it_is_preloaded_after_the_users_libraries_but_before_any_nccl(
    shell, drop_in, given, expected
):
    done = shell.tutti("nccl", "printenv", "LD_PRELOAD", env={"LD_PRELOAD": given})
    assert done.stdout == expected.format(drop_in) + "\n"


def test_pytorchs_wait_for_dumps_is_shortened_unless_it_is_set(shell, drop_in):
    variable = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
    assert shell.tutti("nccl", "printenv", variable).stdout == "250\n"
    assert shell.tutti("nccl", "printenv", variable, env={variable: "9"}).stdout == "9\n"


def test_the_command_passes_arguments_on_and_ends_as_the_program_does(shell, drop_in):
    done = shell.tutti("nccl", "--", "printf", "%s|", "--help", "a b", "$HOME")
    assert done.stdout == "--help|a b|$HOME|" and SILENT in done.stderr
    assert shell.tutti("nccl", "true", env={"NCCL_TUTTI_REPORT": "0"}).stderr == ""
    assert shell.tutti("nccl", "sh", "-c", "exit 7", status=7).stderr == ""
    shell.tutti("nccl", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    assert "no-such-program" in shell.tutti("nccl", "no-such-program", status=127).stderr
    assert "the program is missing" in shell.tutti("nccl", status=2).stderr
    assert "unknown option -n" in shell.tutti("nccl", "-n", 2, "true", status=2).stderr
    assert not list(shell.folder.glob("tutti-nccl-*"))

"""A program's locale changes nothing that Tutti reads or writes, and Tutti leaves it as it is."""

import json
import sys
import textwrap

import pytest

# Both have decimal commas, a dotless lower case of I, and translated errors. In the second, bytes
# from 128 up are letters.
LOCALES = ["tr_TR.UTF-8", "tr_TR.ISO-8859-9"]
ENTRANCES = {
    "setlocale": "locale.setlocale(locale.LC_ALL, name)",
    "uselocale": "libc.uselocale(ctypes.c_void_p(libc.newlocale(0x1FBF, name.encode(), None)))",
}
PROGRAM = """
import ctypes, locale, os
libc = ctypes.CDLL(None)
libc.newlocale.restype = ctypes.c_void_p
name = os.environ["LOCALE_UNDER_TEST"]
{entrance}
def is_turkish():
    text = ctypes.create_string_buffer(8)
    libc.snprintf(text, 8, b"%.1f", ctypes.c_double(0.5))
    return text.value == b"0,5" and libc.strcasecmp(b"I", b"i") != 0
assert is_turkish()
from rank import *
{body}
assert is_turkish()
"""


@pytest.fixture(params=[(name, way) for name in LOCALES for way in ENTRANCES], ids="-".join)
def job(request, shell, locale_path):
    name, way = request.param

    def run(ranks, body, *options, launcher=("tutti", "run"), **keywords):
        program = PROGRAM.format(entrance=ENTRANCES[way], body=textwrap.dedent(body))
        variables = {"LOCPATH": str(locale_path(name)), "LOCALE_UNDER_TEST": name, "LC_ALL": "C"}
        command = *launcher, "-n", ranks, *options, sys.executable, "-c", program
        return shell.run(*command, env=variables, **keywords)

    return run


def test_settings_are_read_in_either_case_and_with_decimal_points(shell, job):
    (shell.folder / "job.conf").write_text(
        "tutti_timeout=1.5 MIN\nreproducible=YES\nlog_level=WARNING\nhost_copy=SINGLE\n"
        "cuda_stream_priority=HIGH\nnet_link=BANDWIDTH=12.5GIBIT/S CAPACITY=2 LATENCY=2.5US\n"
        "tune=BARRIER:SHM/DISSEMINATION; ALLREDUCE:0.5KIB-INF:SHM/RING\n"
    )
    body = """
        algorithm = ctypes.create_string_buffer(64)
        barrier()
        assert lib.tutti_last_algorithm(world, algorithm, 64) == 0
        assert algorithm.value.startswith(b"shm/dissemination"), algorithm.value
        for key, value in (b"description", b"x"), (b"timeout", b"2.5 MINUTES"):
            assert lib.tutti_team_set(world, key, value) == 0, lib.tutti_last_error()
    """
    assert "TUTTI_" not in job(2, body, CONFIG_FILE="job.conf").stderr


def test_a_mistyped_secret_is_not_shown(shell, job):
    (shell.folder / "job.conf").write_text("ticket hunter2")
    assert "(secret)" in job(1, "", CONFIG_FILE="job.conf", status=1).stderr


def test_messages_and_files_are_the_same_as_in_any_other_locale(shell, job):
    body = """
        from rank import How
        assert lib.tutti_barrier(world, ctypes.byref(How(ctypes.sizeof(How), timeout=-0.5))) < 0
        assert b"timeout -0.5 " in lib.tutti_last_error()
        assert lib.tutti_dump(world, b"absent/dump") < 0
        assert b"No such file" in lib.tutti_last_error()
        allreduce(label="ç".encode())
        dump()
    """
    places = {"DUMP_DIR": "dumps", "TRACE_DIR": "traces", "EVENT_LOG": "events"}
    job(1, body, JOB_ID="çI", **places)
    (dump,), (trace,) = shell.folder.glob("dumps/tutti-__I-*"), shell.folder.glob("traces/*")
    assert json.loads(dump.read_text())["entries"][-1]["label"] == "ç"
    assert all(event["ts"] > 1e15 for event in json.loads(trace.read_text()) if "ts" in event)
    assert json.loads((shell.folder / "events").read_text())["job_id"] == "çI"


def test_the_library_s_own_threads_write_english(job):
    body = 'lib.tutti_team_abort(world, b"enough")'
    assert "Not a directory" in job(1, body, DUMP_DIR="/dev/null/dumps").stderr


def test_a_job_works_over_ucx(shell, job):
    if not any(
        lib["name"] == "ucx" and lib["available"] for lib in shell.json("info")["team_libs"]
    ):
        pytest.skip("this build has no UCX")
    done = job(2, "allreduce(); allreduce(1 << 16)", "--hosts", 2, NET_DEVICES="lo")
    assert "UCX" not in done.stdout + done.stderr


@pytest.mark.parametrize("job", [(LOCALES[0], "setlocale")], indirect=True)
def test_a_job_works_under_pmix(shell, job, peer):
    if shell.json("info")["pmix"] == "no":
        pytest.skip("this build has no PMIx")
    launcher = peer("openmpi/bin/mpirun"), "--allow-run-as-root", "--oversubscribe"
    assert job(2, "allreduce(); os.write(1, b'%d' % size)", launcher=launcher).stdout == "22"

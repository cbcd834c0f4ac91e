"""Tests of an installed Tutti, used as a user would: pytest test/cli --prefix DIR."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parent.parent


def pytest_addoption(parser):
    parser.addoption("--prefix", type=Path, help="where Tutti is installed")
    parser.addoption("--peers", type=Path, help="the folder of contrib/check.sh's conda packages")


class Shell:
    """Runs commands in a folder of the test's own. Keywords in capitals are TUTTI_ settings."""

    def __init__(self, prefix, folder):
        self.prefix, self.folder = prefix, folder
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("TUTTI_")}
        self.environment |= {
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
            "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
            "PYTHONPATH": str(SOURCE / "test/support"),
            "LIBRARY_UNDER_TEST": f"{prefix}/lib/libtutti.so",
            "TMPDIR": str(folder),
        }
        self.started = []

    def start(self, *command, env=None, **settings):
        variables = {f"TUTTI_{name}": str(value) for name, value in settings.items()}
        process = subprocess.Popen(
            list(map(str, command)),
            env=self.environment | variables | (env or {}),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, status=0):
        try:
            out, err = process.communicate(timeout=120)
        except subprocess.TimeoutExpired as late:
            pytest.fail(f"{process.args} hangs\n{late.stdout}\n{late.stderr}")
        assert status in (None, process.returncode), f"{process.args}\n{out}\n{err}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, *command, status=0, **settings):
        return self.finish(self.start(*command, **settings), status)

    def tutti(self, *arguments, **keywords):
        return self.run("tutti", *arguments, **keywords)

    def json(self, *arguments, **keywords):
        return json.loads(self.tutti(*arguments, "--json", **keywords).stdout)

    def program(self, body):
        """The command of a rank whose body is Python, with the names of rank.py."""
        return [sys.executable, "-c", "from rank import *\n" + textwrap.dedent(body)]

    def job(self, ranks, body, **keywords):
        return self.tutti("run", "-n", ranks, *self.program(body), **keywords)

    def compile(self, source, output, *flags):
        found = self.run("pkg-config", "--cflags", "--libs", "tutti").stdout.split()
        rpath = f"-Wl,-rpath,{self.prefix}/lib"
        self.run("cc", "-Wall", "-Werror", SOURCE / source, "-o", output, *flags, *found, rpath)
        return self.folder / output

    def await_files(self, pattern, count):
        deadline = time.monotonic() + 60
        while len(found := sorted(self.folder.glob(pattern))) < count:
            assert time.monotonic() < deadline, f"{pattern}: only {found}"
            time.sleep(0.01)
        return found


@pytest.fixture
def shell(request, tmp_path):
    prefix = request.config.getoption("--prefix")
    assert prefix, "give --prefix"
    shell = Shell(prefix.resolve(), tmp_path)
    yield shell
    for process in shell.started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def peer(request):
    def find(path):
        found = (request.config.getoption("--peers") or Path("/nonexistent")) / path
        if not found.exists():
            pytest.skip(f"--peers has no {path}")
        return found

    return find


@pytest.fixture
def network(shell):
    """Runs a script with three hosts h0, h1 and h2 around it; see contrib/network.sh."""
    if shell.run("unshare", "-nm", "true", status=None).returncode != 0:
        pytest.skip("network namespaces need root")

    def run(script, **keywords):
        # The shell must stay, since the bridge lasts only as long as a process is beside it.
        whole = f"set -e; sh '{SOURCE}/contrib/network.sh' 3\n{textwrap.dedent(script)}\nexit 0"
        return shell.run("unshare", "-nm", "bash", "-c", whole, **keywords)

    return run


@pytest.fixture
def source():
    return SOURCE

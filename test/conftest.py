"""Tests of an installed Tutti, used as a user would: pytest test/cli --prefix DIR. Those in
test/project that read object files also need --build DIR."""

import contextlib
import json
import os
import re
import shutil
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
    parser.addoption("--build", type=Path, help="where it was built, with its tests")
    parser.addoption("--peers", type=Path, help="the folder of contrib/check.sh's conda packages")


class Shell:
    """Runs commands in a folder of the test's own. Keywords in capitals are TUTTI_ settings."""

    def __init__(self, prefix, folder):
        self.prefix, self.folder = prefix, folder
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("TUTTI_")}
        # Unbuffered, print writes a line in two parts, and Open MPI 5 may put the first on stderr.
        self.environment.pop("PYTHONUNBUFFERED", None)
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


class Build:
    """A build folder, as its Makefile describes it. Binaries go by the names of their .la files."""

    LIBRARY = "lib/libtutti.la"

    def __init__(self, folder):
        self.folder = folder

    def variable(self, name):
        # Without -o, make would first bring the Makefile up to date.
        command = "make", "-s", "-o", "Makefile", "--eval", f"show: ; @echo $({name})", "show"
        return subprocess.check_output(command, cwd=self.folder, text=True).split()

    def _of(self, binary, suffix):
        return self.variable(re.sub(r"\W", "_", binary) + suffix)

    def objects(self, binary):
        """Maps each object file to its source, as a path below src without the extension."""
        found = {}
        for path in map(Path, self._of(binary, "_OBJECTS")):
            source = path.parent.relative_to("src") / path.stem.split("_la-")[-1]
            found[self.folder / path.parent / ".libs" / f"{path.stem}.o"] = str(source)
        for part in self._of(binary, "_LIBADD"):
            if part.endswith(".la"):
                found |= self.objects(part)
        return found

    def libraries(self, binary):
        """The linker's flags for the system libraries that it needs."""
        flags = [*self._of(binary, "_LIBADD"), *self.variable("LIBS")]
        return [re.sub("^-R", "-Wl,-rpath,", flag) for flag in flags if not flag.endswith(".la")]


@pytest.fixture
def build(request):
    folder = request.config.getoption("--build")
    assert folder, "give --build"
    return Build(folder.resolve())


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


@pytest.fixture(scope="session")
def locale_path(tmp_path_factory):
    """Compiles a locale such as tr_TR.UTF-8, and returns the folder for LOCPATH."""
    folder = tmp_path_factory.mktemp("locales")

    def make(name):
        language, charset = name.split(".")
        if not shutil.which("localedef") or not Path("/usr/share/i18n/locales", language).exists():
            pytest.skip("compiling a locale needs the package `locales`")
        if not (folder / name).exists():
            subprocess.run(["localedef", "-i", language, "-f", charset, folder / name], check=True)
        return folder

    return make


@pytest.fixture
def source():
    return SOURCE

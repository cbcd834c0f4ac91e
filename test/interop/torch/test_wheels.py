"""The wheels of contrib/wheels.sh, from which both packages must have been installed. --peers gives
the folder that has its tools."""

import importlib.metadata
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

SOURCE = Path(__file__).resolve().parents[3]
PACKAGES = ["tutti", "torch_tutti"]
each_package = pytest.mark.parametrize("package", PACKAGES)
IMPORTS = {"tutti": "import tutti", "torch_tutti": "import torch_tutti; torch_tutti.Options"}

# The package of conda-forge that each carried library comes from.
ORIGINS = {
    "ucx": "uc[mpst]",
    "libhwloc": "hwloc",
    "libxml2-16": "xml2",
    "libiconv": "iconv",
    "libzlib": "z-",
    "libnl": "nl-",
    "rdma-core": r"ibverbs|efa|mlx5|\w+-rdmav",
}

# Each rank is a host, so that they speak through UCX.
AS_HOSTS = """
import os
os.environ["TUTTI_HOST_ID"] = os.environ.get("TUTTI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
os.environ["TUTTI_NET_DEVICES"] = "lo"
"""
ALLREDUCE = """
import array, tutti
world = tutti.init()
values = array.array("d", [world.rank + 1] * 100000)
world.allreduce(values)
assert set(values) == {3} and world.last_algorithm().startswith("ucx/")
world.destroy()
"""
TORCH_ALLREDUCE = """
import torch, torch.distributed as dist
rank = int(os.environ["TUTTI_RANK"])
dist.init_process_group("tutti", "file:///tmp/store", rank=rank, world_size=2)
values = torch.full([100000], rank + 1)
dist.all_reduce(values)
assert values.eq(3).all()
try:
    dist.all_reduce(torch.ones(rank + 1))
    raise SystemExit("no exception came through the extension")
except dist.DistBackendError:
    pass
"""
# In one write, since the ranks share their output.
PRINT_LIBRARIES = """
import os
os.write(1, "".join({line.split()[-1] + "\\n" for line in open("/proc/self/maps") if ".so" in line}).encode())
"""


def run(*command, status=0, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "LD_LIBRARY_PATH"} | variables
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def loaded(done, pattern):
    return {path for path in map(Path, done.stdout.split()) if re.match(pattern, path.name)}


def inside(package):
    return Path(importlib.metadata.distribution(package).locate_file(package)).resolve() / "tutti"


@pytest.fixture(autouse=True)
def wheels():
    found = {}
    for package in importlib.metadata.distributions():
        if package.name in PACKAGES and (origin := package.read_text("direct_url.json")):
            found[package.name] = Path(unquote(urlparse(json.loads(origin)["url"]).path))
    if sum("manylinux" in wheel.name and wheel.exists() for wheel in found.values()) < 2:
        pytest.skip("the packages were not both installed from the wheels of contrib/wheels.sh")
    return found


# ---- What the wheels hold ----


@each_package
def test_auditwheel_confirms_the_tag(wheels, package, peer):
    assert wheels[package].name.endswith(f"-manylinux_2_28_{platform.machine()}.whl")
    report = run(peer("wheels/bin/auditwheel"), "show", wheels[package]).stdout
    assert int(re.search(r'tag:\s"manylinux_2_(\d+)_', report)[1]) <= 28


@each_package
def test_every_carried_library_has_its_licence(wheels, package):
    wheel = zipfile.ZipFile(wheels[package])
    texts = {
        name.split("/licenses/")[1].rsplit("/", 1)[0].rsplit("-", 1)[0]: wheel.read(name)
        for name in wheel.namelist()
        if ".dist-info/licenses/" in name
    }
    assert texts["LICENSE"] == (SOURCE / "LICENSE").read_bytes()
    carried = [Path(name).name for name in wheel.namelist() if "/carried/" in name]
    assert "libuct_ib.so.0" in carried
    for library in carried:
        (origin,) = [name for name, start in ORIGINS.items() if re.match(f"lib({start})", library)]
        assert b"copyright" in texts[origin].lower(), library
    metadata = importlib.metadata.metadata(package)
    assert metadata["License-Expression"] == "BSD-3-Clause AND LicenseRef-carried-libraries"
    paths = [name.partition(".dist-info/licenses/")[2] for name in wheel.namelist()]
    assert set(metadata.get_all("License-File")) == set(filter(None, paths))
    has_cuda = f"{package}/tutti/lib/tutti/tutti_cuda.so" in wheel.namelist()
    assert (b"NVIDIA" in texts.get("cuda", b"")) == has_cuda


@each_package
def test_no_binary_looks_for_libraries_outside_its_package(package):
    binaries = [*inside(package).parent.rglob("*.so*"), inside(package) / "bin/tutti"]
    paths = re.findall(r"\((R\w*PATH)\).*\[(.*)\]", run("readelf", "-d", *binaries).stdout)
    assert len(paths) == len(binaries)
    for kind, path in paths:
        assert kind == "RUNPATH" and all(part.startswith("$ORIGIN") for part in path.split(":"))


def test_only_the_backend_requires_anything_and_that_is_its_pytorch(wheels):
    release = importlib.metadata.version("torch").split("+")[0]
    assert importlib.metadata.requires("torch_tutti") == [f"torch=={release}"]
    assert f"+torch{release}-" in wheels["torch_tutti"].name
    assert not importlib.metadata.requires("tutti") and "-cp311-abi3-" in wheels["tutti"].name


@each_package
def test_each_package_has_the_command(package):
    (script,) = importlib.metadata.distribution(package).entry_points.select(
        name="tutti", group="console_scripts"
    )
    code = f"from {script.module} import {script.attr}; {script.attr}()"
    version = importlib.metadata.version("tutti")
    assert run(sys.executable, "-c", code, "--version").stdout == f"tutti {version}\n"


# ---- Sharing a process ----


def test_both_packages_carry_the_same_files():
    def files(package):
        return {path.name: path.read_bytes() for path in inside(package).glob("*/**/*.so*")}

    assert "libtutti.so.0" in files("tutti") and files("tutti") == files("torch_tutti")


@pytest.mark.parametrize("order", [PACKAGES, PACKAGES[::-1]], ids=PACKAGES)
def test_both_packages_use_the_library_of_the_first(order):
    done = run(sys.executable, "-c", "\n".join([*map(IMPORTS.get, order), PRINT_LIBRARIES]))
    assert {path.parent.name for path in loaded(done, r"_C\.")} >= set(PACKAGES)
    assert loaded(done, "libtutti") == {inside(order[0]) / "lib/libtutti.so.0"}
    assert len(loaded(done, "libhwloc-tutti")) == 1


@pytest.mark.parametrize(
    ("package", "lack"),
    [("tutti", None), ("tutti", "tutti_last_algorithm"), ("torch_tutti", "tutti_allreduce")],
)
def test_a_library_that_is_too_old_is_named(tmp_path, package, lack):
    version = importlib.metadata.version("tutti")
    old, new = (lack, lack.upper()) if lack else (version, re.sub(r"\d", "0", version))
    library = shutil.copytree(inside(package), tmp_path / "old") / "lib/libtutti.so.0"
    library.write_bytes(library.read_bytes().replace(f"{old}\0".encode(), f"{new}\0".encode()))
    code = f"import ctypes; ctypes.CDLL('{library}'); {IMPORTS[package]}"
    said = run(sys.executable, "-c", code, status=1).stderr
    assert f"from {library}, which is too old for {package} {version}" in said
    assert (f"it lacks {lack}." if lack else f"has loaded Tutti {new} ") in said


def test_tutti_uses_the_ucx_of_an_mpi_that_has_started(peer):
    pytest.importorskip("mpi4py")
    mpi = peer("openmpi").resolve()
    code = f"from mpi4py import MPI{AS_HOSTS}{ALLREDUCE}assert MPI.COMM_WORLD.allreduce(1) == 2"
    command = [mpi / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    command += [
        "--mca",
        "pml",
        "ucx",
        "--mca",
        "pml_ucx_tls",
        "any",
        "--mca",
        "pml_ucx_devices",
        "any",
    ]
    variables = {"MPI4PY_LIBMPI": f"{mpi}/lib/libmpi.so.40", "UCX_NET_DEVICES": "lo"}
    done = run(*command, sys.executable, "-c", code + PRINT_LIBRARIES, **variables)
    assert {path.parent for path in loaded(done, r"libuc[mpst]\.")} == {mpi / "lib"}


def test_an_older_ucx_that_is_partly_loaded_is_completed(peer):
    """Open MPI leaves it so when it has tried UCX and chosen something else."""
    folder = peer("ucx-1.18/lib").resolve()
    code = (
        f"import ctypes; ctypes.CDLL('{folder}/libucs.so.0'){AS_HOSTS}{ALLREDUCE}{PRINT_LIBRARIES}"
    )
    done = run(inside("tutti") / "bin/tutti", "run", "-n", 2, sys.executable, "-c", code)
    assert {path.parent for path in loaded(done, r"libuc[mpst]\.")} == {folder}
    assert "incompatible" not in done.stderr


# ---- A bare machine ----


@pytest.fixture
def bare_job(tmp_path, peer):
    """Runs two ranks in a root that has glibc 2.28, GCC 8's runtime, loopback, and the given paths."""
    if subprocess.run(["unshare", "-mn", "true"], capture_output=True).returncode:
        pytest.skip("namespaces need root")
    glibc = peer(f"wheels/{platform.machine()}-conda-linux-gnu/sysroot/lib64")
    system = {glibc: "/lib64"}
    for name in "libgcc_s.so.1", "libstdc++.so.6":
        system[peer(f"wheels-platform/lib/{name}")] = f"/usr/lib64/{name}"

    def job(paths, command, python, code):
        root = tmp_path / "root"
        (root / "tmp").mkdir(parents=True)
        (root / "lib").symlink_to("lib64")
        steps = [["ip", "link", "set", "lo", "up"]]
        places = {path: path for path in ["/dev", "/proc", "/sys", *paths]} | system
        for path, place in places.items():
            target = root / Path(place).relative_to("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.mkdir(exist_ok=True) if Path(path).is_dir() else target.touch()
            steps.append(["mount", "--rbind", path, target])
        ranks = [python, "-c", AS_HOSTS + code + PRINT_LIBRARIES]
        steps.append(["env", "-i", shutil.which("chroot"), root, command, "run", "-n", 2, *ranks])
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        done = run("unshare", "-mn", "sh", "-ec", script)
        assert loaded(done, "libc-") == {Path("/lib64/libc-2.28.so")}
        return done

    return job


def test_two_hosts_with_nothing_but_python_3_11(bare_job, wheels, peer, tmp_path):
    python, venv = peer("wheels/bin/python3.11").resolve(), tmp_path / "venv"
    run(python, "-m", "venv", "--without-pip", venv)
    run(python, "-m", "pip", "--python", venv, "install", "--no-index", wheels["tutti"])
    paths = [python, python.parents[1] / "lib/python3.11", venv]
    done = bare_job(paths, venv / "bin/tutti", venv / "bin/python", ALLREDUCE)
    assert done.stderr == ""
    # UCX has found its modules, and those have found the drivers.
    assert loaded(done, "libuct_ib_mlx5") and loaded(done, "libbnxt_re")


def test_two_hosts_with_nothing_but_pytorch(bare_job):
    if not Path(sys.base_prefix, "conda-meta").exists():
        pytest.skip("only a Python from conda runs without the system's libraries")
    carried = inside("torch_tutti") / "lib/tutti/carried"
    command = inside("torch_tutti") / "bin/tutti"
    done = bare_job([sys.base_prefix, sys.prefix], command, sys.executable, TORCH_ALLREDUCE)
    assert {path.parent for path in loaded(done, r"libuc[mpst]\.|libhwloc-")} == {carried}


# ---- Building ----


def pip_install(folder, prefix, status=0):
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--target",
        folder,
        SOURCE / "contrib/python",
    ]
    return run(*command, status=status, PYTHON_TUTTI_PREFIX=str(prefix), CFLAGS="-O0")


def test_pip_builds_a_package_with_the_machines_own_compiler(shell):
    pip_install(shell.folder, shell.prefix)
    command = [shell.folder / "bin/tutti", "run", "-n", 2, sys.executable, "-c"]
    done = run(*command, AS_HOSTS + ALLREDUCE + PRINT_LIBRARIES, PYTHONPATH=str(shell.folder))
    assert loaded(done, "libtutti") == {shell.folder / "tutti/tutti/lib/libtutti.so.0"}


def test_an_editable_install_is_refused(tmp_path):
    command = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--prefix", tmp_path]
    said = run(*command, "-e", SOURCE / "contrib/python", status=1).stderr
    assert "tutti cannot be installed as editable" in said


def test_pip_configures_a_copy_of_a_tree_that_configure_would_refuse(tmp_path):
    """configure checks the tree before the compiler, and a bad one saves the test a build."""
    tree = tmp_path / "a space"
    shutil.copytree(SOURCE, tree, ignore=shutil.ignore_patterns(".*", "build-[!a]*", "*.cache"))
    (tree / "config.status").touch()
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "-w", tmp_path]
    variables = {"PYTHON_TUTTI_PREFIX": "", "PYTHON_TUTTI_CONFIGURE": "CC=false"}
    said = run(*command, tree / "contrib/python", status=1, **variables).stderr
    assert "C compiler cannot create executables" in said


def test_a_prefix_without_tutti_is_named(tmp_path):
    said = pip_install(tmp_path, tmp_path, status=1).stderr
    assert "PYTHON_TUTTI_PREFIX" in said and f"there is no {tmp_path}/include/tutti.h" in said


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--torch", "/bin/false"], "/bin/false is not a Python with PyTorch"),
        (["--torch"], "--torch needs a Python"),
        (["--torch=python3", "--without-torch"], "rules out"),
        (["--prefix=/usr"], '"--prefix=/usr" is neither an option'),
    ],
)
def test_wrong_arguments_are_named(arguments, said):
    assert said in run(SOURCE / "contrib/wheels.sh", *arguments, status=1).stderr

"""Builds Tutti into the package, and the backend against the PyTorch that is installed.

TORCH_TUTTI_CONFIGURE holds more options for Tutti's configure. With TORCH_TUTTI_PREFIX, the Tutti
that is installed there is copied and none is built.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

ASK_TORCH = """
import json, torch
from torch.utils import cpp_extension
print(json.dumps({"version": torch.__version__, "cuda": bool(torch.version.cuda),
    "abi": int(torch.compiled_with_cxx11_abi()), "include": cpp_extension.include_paths(),
    "lib": cpp_extension.library_paths()}))
"""


def installed_torch() -> Any:
    """pip hides the user's packages from a build through the environment, so ask without that."""
    visible = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (dict(os.environ), visible):
        answer = subprocess.run(
            [sys.executable, "-c", ASK_TORCH],
            env=environment | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
            capture_output=True,
            text=True,
        )
        if answer.returncode == 0:
            torch = json.loads(answer.stdout.splitlines()[-1])
            if [int(part) for part in torch["version"].split(".")[:2]] < [2, 11]:
                sys.exit(f"torch_tutti needs PyTorch 2.11 or later, and found {torch['version']}.")
            return torch
    sys.exit(
        "torch_tutti is built for the PyTorch that is installed: install that first. "
        f"(With uv, add --no-build-isolation.)\n{answer.stderr}"
    )


def build_tutti(folder: Path, wants_cuda: bool) -> Path:
    if not (ROOT / "configure").exists():
        subprocess.run([ROOT / "autogen.sh"], check=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    options = [f"--prefix={folder}/prefix", *([] if wants_cuda else ["--without-cuda"])]
    options += shlex.split(os.environ.get("TORCH_TUTTI_CONFIGURE", ""))
    if subprocess.run([ROOT / "configure", "CFLAGS=-O2", *options], cwd=folder).returncode:
        sys.exit("Tutti's configure failed; it says why above.")
    subprocess.run(["make", f"-j{len(os.sched_getaffinity(0))}", "install"], cwd=folder, check=True)
    return folder / "prefix"


class Build(build_ext):
    def build_extension(self, ext: Extension) -> None:
        torch = installed_torch()
        work = Path(self.build_temp).resolve()
        given = os.environ.get("TORCH_TUTTI_PREFIX")
        prefix = Path(given) if given else build_tutti(work / "tutti", torch["cuda"])
        output = Path(self.get_ext_fullpath(ext.name))
        shutil.rmtree(output.parent / "tutti", ignore_errors=True)
        for pattern in ("bin/tutti", "lib/libtutti.so.0", "lib/tutti/*.so"):
            for path in prefix.glob(pattern):
                target = output.parent / "tutti" / path.relative_to(prefix)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        (output.parent / "tutti/torch-version").write_text(torch["version"])

        # One unit, since PyTorch's headers take nearly all of the time.
        work.mkdir(parents=True, exist_ok=True)
        (work / "all.cpp").write_text("".join(f'#include "{HERE / s}"\n' for s in ext.sources))
        command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-O2", "-shared"]
        command += ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
        command += ["-Wno-missing-field-initializers", f"-D_GLIBCXX_USE_CXX11_ABI={torch['abi']}"]
        command += [*shlex.split(os.environ.get("CXXFLAGS", "")), f"-I{prefix}/include"]
        for folder in (*torch["include"], sysconfig.get_paths()["include"]):
            command += ["-isystem", folder]
        command += [str(work / "all.cpp"), "-o", str(output), f"-L{prefix}/lib", "-ltutti"]
        command += [f"-L{folder}" for folder in torch["lib"]]
        command += ["-lc10", "-ltorch_cpu", "-ltorch_python", "-Wl,-rpath,$ORIGIN/tutti/lib"]
        if subprocess.run(command).returncode:
            sys.exit(f"torch_tutti does not compile for PyTorch {torch['version']}; see above.")


setup(
    version=re.findall(r"AC_INIT\(\[Tutti\], \[(.*?)\]", (ROOT / "configure.ac").read_text())[0],
    ext_modules=[
        Extension("torch_tutti._C", sorted(f"csrc/{s.name}" for s in HERE.glob("csrc/*.cpp")))
    ],
    cmdclass={"build_ext": Build},
)

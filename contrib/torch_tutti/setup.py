"""Builds Tutti into the package, and the backend against the PyTorch that is installed."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "wheels"))
import extension

# pip runs this file several times, and importing PyTorch takes seconds.
ASK_RELEASE = """
import importlib.metadata, json
print(json.dumps(importlib.metadata.version("torch")))
"""
ASK_BUILD = """
import json, torch
from torch.utils import cpp_extension
print(json.dumps({"version": torch.__version__, "cuda": bool(torch.version.cuda),
    "abi": int(torch.compiled_with_cxx11_abi()), "include": cpp_extension.include_paths()}))
"""


@functools.cache
def ask_torch(script: str) -> Any:
    """pip hides the user's packages from a build through the environment, so ask without that."""
    visible = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (dict(os.environ), visible):
        answer = subprocess.run(
            [sys.executable, "-c", script],
            env=environment | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
            capture_output=True,
            text=True,
        )
        if answer.returncode == 0:
            return json.loads(answer.stdout.splitlines()[-1])
    sys.exit(
        "torch_tutti is built for the PyTorch that is installed: install that first. "
        f"(With uv, add --no-build-isolation.)\n{answer.stderr}"
    )


class Build(extension.Build):
    stem = "TORCH_TUTTI"
    linker = extension.CXX

    def configure_options(self) -> list[str]:
        return [] if ask_torch(ASK_BUILD)["cuda"] else ["--without-cuda"]

    def compile_sources(self, sources: list[Path], inside: Path) -> list[str]:
        torch = ask_torch(ASK_BUILD)
        (inside / "torch-version").write_text(torch["version"])
        # One unit, since PyTorch's headers take nearly all of the time.
        unit = self.work / "backend.cpp"
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
        flags = [f"-isystem{folder}" for folder in torch["include"]]
        stacks = sorted(extension.ROOT.glob("contrib/python/csrc/stacks_*.c"))
        return [
            *(self.compile(extension.C, source) for source in stacks),
            self.compile(extension.CXX, unit, f"-D_GLIBCXX_USE_CXX11_ABI={torch['abi']}", *flags),
            # A manylinux wheel may need no library from outside. As an auxiliary, the one that
            # `import torch` has loaded serves the extension, and so do those that it needs.
            "-Wl,--auxiliary,libtorch_python.so",
        ]


# Without a label such as +cu130: a release's builds for the CPU and for CUDA have one interface.
release = ask_torch(ASK_RELEASE).split("+")[0]
if [int(part) for part in release.split(".")[:2]] < [2, 11]:
    sys.exit(f"torch_tutti needs PyTorch 2.11 or later, and found {release}.")
extension.setup(
    "torch_tutti",
    "csrc/*.cpp",
    Build,
    version=f"{extension.VERSION}+torch{release}",
    install_requires=[f"torch=={release}"],
)

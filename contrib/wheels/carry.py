"""Copies the libraries that an installed Tutti needs from a conda environment into its prefix, with
their licences:

    carry.py PREFIX ENVIRONMENT [CUDA TOOLKIT]

A copy gets a name of its own, so that nothing else in the process is served by it. UCX is the
exception. A second UCX would overwrite the hooks by which the first hears of munmap, and a
registration cache that misses one sends stale data. So UCX keeps its names, and the loader gives
Tutti and MPI the same one.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# What every manylinux system has, and Tutti itself.
NOT_CARRIED = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|tutti)\.so")
# Not those for CUDA, which need the driver and one version of the runtime.
UCX_MODULES = ["uct_cma", "uct_ib", "uct_ib_efa", "uct_ib_mlx5"]
# Where NVIDIA's installer, its packages for Debian and for PyPI, and Debian's own put the text.
CUDA_LICENCES = [
    "EULA.txt",
    "LICENSE",
    "../../share/doc/cuda-cudart-[0-9]*/copyright",
    "dist-info/nvidia_cuda_runtime*/**/License.txt",
    "../../nvidia_cuda_runtime*/**/License.txt",
    "share/doc/nvidia-cuda-dev/copyright",
]


def patchelf(*arguments: str | Path) -> list[str]:
    return subprocess.check_output(["patchelf", *arguments], text=True).split()


class Carrier:
    def __init__(self, prefix: Path, environment: Path) -> None:
        self.environment = environment
        self.folder = prefix / "lib/tutti/carried"
        self.licences = prefix / "share/doc/tutti/licenses"
        records = [json.loads(path.read_text()) for path in environment.glob("conda-meta/*.json")]
        self.owners = {file: record for record in records for file in record["files"]}
        self.names: dict[Path, str] = {}

    def take(self, file: str) -> Path:
        """Adds a file's licence, and returns the file as it was packaged. Conda has written the
        builder's own paths into the one in the environment."""
        if not (record := self.owners.get(file)):
            sys.exit(f"carry.py: Tutti needs {file}, which no package in {self.environment} has")
        package = Path(record["extracted_package_dir"])
        if not (package / "info/licenses").is_dir():
            sys.exit(
                f"carry.py: {package} has no licence. If conda's cache has been cleaned, "
                f"remove {self.environment} and build again."
            )
        target = self.licences / f"{record['name']}-{record['version']}"
        shutil.copytree(package / "info/licenses", target, dirs_exist_ok=True)
        return (package / file).resolve()

    def carry(self, file: str) -> str:
        """Copies a library with all that it needs, and returns its new name."""
        source = self.take(file)
        if source not in self.names:
            target = self.folder / Path(file).relative_to("lib")
            if self.owners[file]["name"] != "ucx":
                digest = hashlib.sha256(source.read_bytes()).hexdigest()[:8]
                target = self.folder / target.name.replace(".so", f"-tutti-{digest}.so", 1)
            self.names[source] = target.name
            target.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["strip", "--strip-debug", source, "-o", target], check=True)
            patchelf("--set-soname", target.name, target)
            self.complete(target)
        return self.names[source]

    def complete(self, binary: Path, *more_folders: Path) -> None:
        """Makes a binary find what it needs among the copies."""
        for name in patchelf("--print-needed", binary):
            if not NOT_CARRIED.match(name):
                is_module = f"lib/ucx/{name}" in self.owners
                new_name = self.carry(f"lib/ucx/{name}" if is_module else f"lib/{name}")
                patchelf("--replace-needed", name, new_name, binary)
        folders = dict.fromkeys([binary.parent, self.folder, *more_folders])
        path = ":".join(f"$ORIGIN/{os.path.relpath(folder, binary.parent)}" for folder in folders)
        patchelf("--remove-rpath", binary)  # or a longer one would stay in the file as text
        patchelf("--set-rpath", path, binary)

    def carry_ucx_modules(self) -> None:
        """UCX finds its modules in `ucx` beside libucs, and its settings in `../etc`."""
        for module in UCX_MODULES:
            self.carry(f"lib/ucx/lib{module}.so.0")
        # libibverbs would look for its drivers where it was built, but each registers itself when
        # it is loaded.
        drivers = [file for file in self.owners if re.match(r"lib/libibverbs/.*\.so$", file)]
        for driver in drivers:
            patchelf("--add-needed", self.carry(driver), self.folder / "ucx/libuct_ib.so.0")
        shutil.copytree(self.take("etc/ucx/ucx.conf").parent, self.folder.parent / "etc/ucx")

    def add_cuda_licence(self, toolkit: Path) -> None:
        """The CUDA runtime is linked into the modules."""
        found = [path for pattern in CUDA_LICENCES for path in sorted(toolkit.glob(pattern))]
        if not found:
            sys.exit(
                f"carry.py: the CUDA Toolkit in {toolkit} has no licence where one is expected. "
                "Copy its text to EULA.txt there, or build --without-cuda."
            )
        (self.licences / "cuda-runtime").mkdir()
        shutil.copyfile(found[0], self.licences / "cuda-runtime" / found[0].name)


def main(prefix: Path, environment: Path, toolkit: Path | None = None) -> None:
    carrier = Carrier(prefix, environment)
    for binary in [prefix / "lib/libtutti.so.0", *prefix.glob("lib/tutti/*.so")]:
        carrier.complete(binary)
    carrier.complete(prefix / "bin/tutti", prefix / "lib")
    if (prefix / "lib/tutti/tutti_ucx.so").exists():
        carrier.carry_ucx_modules()
    if toolkit:
        carrier.add_cuda_licence(toolkit)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

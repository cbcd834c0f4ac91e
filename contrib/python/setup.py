"""Builds Tutti into the package, and an extension that serves every Python from 3.11."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "wheels"))
import extension


class Build(extension.Build):
    stem = "PYTHON_TUTTI"

    def compile_sources(self, sources: list[Path], inside: Path) -> list[str]:
        # A function outside the limited API is not declared, which older compilers only warn of.
        flags = "-DPy_LIMITED_API=0x030B0000", "-Werror=implicit-function-declaration"
        return [*(self.compile(extension.C, source, *flags) for source in sources), "-lm"]


extension.setup("tutti", "csrc/*.c", Build, abi3="cp311", version=extension.VERSION)

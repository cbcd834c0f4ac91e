"""What the setup.py of both Python packages share: a package is the extension `_C`, with Tutti
beside it in the folder `tutti`.

Each package reads two variables, which begin with a stem of its own. STEM_CONFIGURE holds more
options for Tutti's configure. With STEM_PREFIX, the Tutti that is installed there is copied and
none is built.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.editable_wheel import editable_wheel

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
VERSION: str = re.findall(r"AC_INIT\(\[Tutti\], \[(.*?)\]", (ROOT / "configure.ac").read_text())[0]

REQUIRED = ["include/tutti.h", "bin/tutti", "lib/libtutti.so.0"]
# Only a prefix that carry.py has completed has the last two, and the licences.
COPIED = [*REQUIRED[1:], "lib/tutti/*.so", "lib/tutti/carried/**/*.*", "lib/tutti/etc/ucx/*"]
LICENCES = "share/doc/tutti/licenses"

# What Tutti's build reads at the top of the tree, the last four of which autogen.sh makes, and what
# a build in place leaves below it.
SOURCES = ["LICENSE", "Makefile.am", "README.md", "autogen.sh", "configure.ac"]
SOURCES += ["build-aux", "contrib", "docs", "examples", "m4", "packaging", "src", "test"]
SOURCES += ["Makefile.in", "aclocal.m4", "config.h.in", "configure"]
BUILT = ["*.o", "*.lo", "*.la", ".libs", ".deps", ".dirstamp", "__pycache__"]

C = ("CC", "cc", "CFLAGS", "-std=gnu11")
CXX = ("CXX", "c++", "CXXFLAGS", "-std=c++20")


def words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def run(command: Sequence[str | Path], failure: str, folder: Path | None = None) -> None:
    try:
        subprocess.run(command, cwd=folder, check=True)
    except subprocess.CalledProcessError:
        sys.exit(f"{failure}; the cause is above.")
    except OSError as error:
        sys.exit(f"{failure}: {error}. docs/install.md lists what a build needs.")


def copy_sources(folder: Path) -> Path:
    """configure refuses a tree that is configured in place, or has a space in its path. The copies
    keep their times, or make would want the Autotools."""
    folder.mkdir()
    for path in (ROOT / name for name in SOURCES):
        if path.is_dir():
            unwanted = shutil.ignore_patterns(*BUILT)
            shutil.copytree(path, folder / path.name, symlinks=True, ignore=unwanted)
        elif path.exists():
            shutil.copy2(path, folder)
    return folder


def build_tutti(folder: Path, options: Sequence[str]) -> Path:
    copy = copy_sources(folder / "sources")
    if not (copy / "configure").exists():
        run([copy / "autogen.sh"], "Tutti's autogen.sh failed")
    prefix = folder / "prefix"
    configure = [f"{copy}/configure", "CFLAGS=-O2", f"--prefix={prefix}", f"--libdir={prefix}/lib"]
    run([*configure, "--without-mpi", *options], "Tutti's configure failed", folder)
    run(["make", f"-j{len(os.sched_getaffinity(0))}", "install"], "Tutti does not build", folder)
    return prefix


def copy_tutti(prefix: Path, folder: Path) -> None:
    for pattern in COPIED:
        for path in prefix.glob(pattern):
            target = folder / path.relative_to(prefix)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)


def write_guard(folder: Path, package: str, prefix: Path) -> None:
    """Writes what guard.c describes: weak.h, and needs.c."""
    header = (prefix / "include/tutti.h").read_text()
    functions = re.findall(r"(?m)^(?!static|typedef|template)\w[^(\n]*\b(tutti_\w+)\(", header)
    weak = "".join(f'__asm__(".weak {name}");\n' for name in functions)
    (folder / "weak.h").write_text(f"#define PyInit__C guard_init_module\n{weak}")
    names = "".join(f'"{name}", ' for name in functions)
    (folder / "needs.c").write_text(
        f'const char guard_package[] = "{package}", guard_version[] = "{VERSION}";\n'
        f"const char *const guard_functions[] = {{{names}0}};\n"
    )


class Build(build_ext):
    """A package's subclass names its stem, and compiles its sources."""

    stem: str
    linker = C

    def configure_options(self) -> list[str]:
        return []

    def compile_sources(self, sources: list[Path], inside: Path) -> list[str]:
        """Returns the linker's arguments. Files in `inside` become part of the package."""
        raise NotImplementedError

    def compile(self, language: Sequence[str], source: Path, *flags: str) -> str:
        compiler, default, user_flags, standard = language
        output = f"{self.work}/{source.parent.name}-{source.name}.o"
        command = [*words(compiler, default), standard, "-O2", "-fPIC", "-fvisibility=hidden"]
        command += ["-Wall", "-Wextra", "-Wno-missing-field-initializers", *words(user_flags)]
        command += [f"-I{self.prefix}/include", f"-I{ROOT}/contrib/python/csrc", *flags]
        command += ["-isystem", sysconfig.get_paths()["include"], "-include", f"{self.work}/weak.h"]
        run([*command, "-c", source, "-o", output], f"{source.name} does not compile")
        return output

    def find_tutti(self) -> Path:
        given = os.environ.get(f"{self.stem}_PREFIX")
        if not given:
            options = [*self.configure_options(), *words(f"{self.stem}_CONFIGURE")]
            return build_tutti(self.work, options)
        for name in REQUIRED:
            if not os.path.isabs(given) or not Path(given, name).exists():
                sys.exit(
                    f"{self.stem}_PREFIX must be the absolute path of an installed Tutti, "
                    f"and there is no {Path(given, name).absolute()}."
                )
        return Path(given)

    def build_extension(self, ext: Any) -> None:
        self.work = Path(self.build_temp).resolve()
        self.work.mkdir(parents=True, exist_ok=True)
        self.prefix = self.find_tutti()
        output = Path(self.get_ext_fullpath(ext.name))
        copy_tutti(self.prefix, output.parent / "tutti")
        write_guard(self.work, self.distribution.get_name(), self.prefix)

        sources = [Path(source).resolve() for source in ext.sources]
        command = [*words(*self.linker[:2]), "-shared", *words(self.linker[2]), *words("LDFLAGS")]
        command += self.compile_sources(sources, output.parent / "tutti")
        command += [self.compile(C, HERE / "guard.c"), self.compile(C, self.work / "needs.c")]
        # Weak references do not count as a need.
        command += ["-Wl,--no-as-needed", f"{self.prefix}/lib/libtutti.so.0", "-pthread", "-ldl"]
        command += ["-Wl,--enable-new-dtags,-rpath,$ORIGIN/tutti/lib", "-o", str(output)]
        run(command, f"{ext.name} does not link")


class Wheel(bdist_wheel):
    def write_wheelfile(self, wheelfile_base: str, *others: str) -> None:
        """Adds the licences, which setuptools would take only from the package's own folder."""
        super().write_wheelfile(wheelfile_base, *others)
        folder = Path(wheelfile_base, "licenses")
        folder.mkdir(exist_ok=True)
        shutil.copy(ROOT / "LICENSE", folder)
        if (carried := self.get_finalized_command("build_ext").prefix / LICENCES).exists():
            shutil.copytree(carried, folder, dirs_exist_ok=True)
        declare_licences(Path(wheelfile_base, "METADATA"), folder, carried.exists())


def declare_licences(metadata: Path, folder: Path, carries_others: bool) -> None:
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    addition = " AND LicenseRef-carried-libraries" if carries_others else ""
    addition += "".join(f"\nLicense-File: {file}" for file in files)
    text = metadata.read_text("utf-8")
    text = re.sub(r"(?m)^License-Expression: .*", lambda line: line[0] + addition, text, count=1)
    metadata.write_text(text, "utf-8")


class EditableWheel(editable_wheel):
    def run(self) -> None:
        sys.exit(
            f"{self.distribution.get_name()} cannot be installed as editable, since the library "
            "is built into the package; install it without -e."
        )


def setup(package: str, sources: str, build: type[Build], abi3: str = "", **metadata: Any) -> None:
    """`sources` is a pattern, and `abi3` the tag of the oldest Python if the wheel is to be one."""
    files = sorted(map(str, Path().glob(sources)))
    # A folder that stayed would bring the files of an earlier build into the wheel.
    with tempfile.TemporaryDirectory() as folder:
        setuptools.setup(
            ext_modules=[setuptools.Extension(f"{package}._C", files, py_limited_api=bool(abi3))],
            cmdclass={"build_ext": build, "bdist_wheel": Wheel, "editable_wheel": EditableWheel},
            options={"build": {"build_base": folder}, "bdist_wheel": {"py_limited_api": abi3}},
            **metadata,
        )

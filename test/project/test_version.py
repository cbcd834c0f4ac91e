"""The release's number is the same wherever it stands, and shows that the release only adds."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
(VERSION,) = re.findall(r"AC_INIT\(\[Tutti\], \[(.*?)\]", (SOURCE / "configure.ac").read_text())
MAJOR, MINOR, _ = map(int, VERSION.split("."))
REQUESTS = [("0.1", True), ("0.1.0", True), (VERSION, True), (f"{MAJOR}.{MINOR + 1}", False)]


def test_the_command_and_pkg_config_name_the_release(shell):
    assert shell.tutti("--version").stdout == f"tutti {VERSION}\n"
    assert shell.run("pkg-config", "--modversion", "tutti").stdout == f"{VERSION}\n"


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("debian/changelog", r"\Atutti \((.*?)\)"),
        ("packaging/conda/recipe.yaml", r'(?m)^  version: "(.*)"'),
        ("packaging/spack/spack_repo/tutti/packages/tutti/package.py", r'version\("(.*?)"'),
        ("docs/install.md", r"torch_tutti-([\d.]+)\+"),
    ],
)
def test_a_file_that_repeats_the_version_has_the_present_one(path, pattern):
    assert re.search(pattern, (SOURCE / path).read_text())[1] == VERSION


def test_the_library_keeps_the_soname_and_the_symbol_version_of_the_first_release(shell):
    library = (shell.prefix / "lib/libtutti.so").resolve()
    assert library.name == "libtutti.so.0.1.0"  # The 1 counts the releases that have added.
    assert "soname: [libtutti.so.0]" in shell.run("readelf", "-d", library).stdout
    names = shell.run("nm", "-D", "--defined-only", library).stdout
    assert set(re.findall(r"@@(\S+)", names)) == {"TUTTI_0.1"}


@pytest.mark.parametrize(("wanted", "is_met"), REQUESTS)
def test_pkg_config_meets_a_request_for_this_release_or_an_earlier_one(shell, wanted, is_met):
    shell.run("pkg-config", "--exists", f"tutti >= {wanted}", status=0 if is_met else 1)


@pytest.mark.parametrize(("wanted", "is_met"), REQUESTS)
def test_cmake_meets_a_request_for_this_release_or_an_earlier_one(shell, wanted, is_met):
    (shell.folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\n"
        "project(app NONE)\n"
        f"find_package(Tutti {wanted} REQUIRED)\n"
    )
    prefix = f"-DCMAKE_PREFIX_PATH={shell.prefix}"
    said = shell.run("cmake", "-B", "made", prefix, status=0 if is_met else 1).stderr
    assert is_met or f"version: {VERSION}" in said

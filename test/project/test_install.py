"""What an installed Tutti gives to a project that builds on it: a program or a team library."""

import platform
import re
import shutil

import pytest


def test_only_versioned_tutti_symbols_are_exported(shell):
    lines = shell.run("nm", "-D", "--defined-only", shell.prefix / "lib/libtutti.so").stdout
    names = [line.split()[2] for line in lines.splitlines() if line.split()[1] != "A"]
    assert [name for name in names if not re.fullmatch(r"tutti_\w+@@TUTTI_\S+", name)] == []
    header = re.sub(r"(?s)/\*.*?\*/", "", (shell.prefix / "include/tutti.h").read_text())
    declared = set(re.findall(r"(?m)^(?!typedef|template)\w[\w *]*?\b(tutti_\w+)\(", header))
    assert len(declared) > 40 and declared <= {name.split("@")[0] for name in names}


def test_a_team_library_of_another_abi_is_skipped_with_the_reason(shell):
    shell.compile(
        "test/support/plugins/faulty.c", "tutti_faulty.so", "-shared", "-fPIC", "-DABI=99"
    )
    assert "ABI 99" in shell.tutti("perf", "broadcast", "-n", 2, "-e", 8, PLUGIN_PATH=".").stderr
    assert "ABI 99" in shell.tutti("info", PLUGIN_PATH=".").stdout


def test_ranks_with_different_builds_of_a_team_library_are_told_so(shell):
    for rank, score in enumerate((1000, 1000, 1)):
        (shell.folder / str(rank)).mkdir()
        module = f"{rank}/tutti_faulty.so"
        shell.compile(
            "test/support/plugins/faulty.c", module, "-shared", "-fPIC", f"-DSCORE={score}"
        )
    command = "TUTTI_PLUGIN_PATH=$TUTTI_RANK exec tutti perf barrier"
    errors = shell.tutti("run", "-n", 3, "sh", "-c", command, status=1).stderr
    assert re.search("rank 0 .* and rank 2 .* score tables differ", errors)


CXX_PROGRAM = """
#include <tutti.h>
int main()
{
    tutti_team_t *world;
    int x = 1;
    return tutti_init(TUTTI_OPTIONS(.settings = "TEAM_LIBS=ucx"), &world) ||
           tutti_allreduce(world, &x, &x, 1, TUTTI_INT32, TUTTI_SUM, TUTTI_CALL(.timeout = 50)) ||
           x != 2 || tutti_team_destroy(world);
}
"""
CXX_PROJECT = """
cmake_minimum_required(VERSION 3.13)
project(app CXX)
find_package(Tutti 99 QUIET)
if(Tutti_FOUND)
    message(FATAL_ERROR "it takes itself for version 99")
endif()
find_package(Tutti REQUIRED)
add_executable(app app.cpp)
target_link_libraries(app Tutti::tutti)
"""


def test_a_moved_prefix_serves_cxx_through_pkg_config_and_cmake(shell):
    moved = shutil.copytree(shell.prefix, shell.folder / "moved", symlinks=True)
    (shell.folder / "app.cpp").write_text(CXX_PROGRAM)
    (shell.folder / "CMakeLists.txt").write_text(CXX_PROJECT)
    found = {"PKG_CONFIG_PATH": f"{moved}/lib/pkgconfig"}
    flags = shell.run("pkg-config", "--cflags", "--libs", "tutti", env=found).stdout.split()
    shell.run("c++", "-Wall", "-Werror", "app.cpp", "-o", "app", *flags, f"-Wl,-rpath,{moved}/lib")
    shell.run("cmake", "-B", "made", f"-DCMAKE_PREFIX_PATH={moved}")
    shell.run("cmake", "--build", "made")
    for program in ("./app", "made/app"):
        done = shell.run(moved / "bin/tutti", "run", "-n", 2, program, env={"LD_DEBUG": "files"})
        loaded = set(re.findall(r"calling init: (\S*tutti\S*\.so)", done.stderr))
        assert any("tutti_ucx" in path for path in loaded)
        assert all(path.startswith(str(moved)) for path in loaded), loaded


def test_the_public_interface_has_only_grown(shell, source):
    """To record what was added, copy the now.abi in this test's folder over libtutti.abi."""
    if not shutil.which("abidw") or platform.machine() != "x86_64":
        pytest.skip("it needs abigail-tools on x86-64")
    rules = "--suppressions", source / "test/data/abi/private.suppressions"
    (shell.folder / "public").mkdir()
    shutil.copy(shell.prefix / "include/tutti.h", shell.folder / "public")
    options = ["--headers-dir", "public", "--drop-private-types", "--exported-interfaces-only"]
    options += ["--drop-undefined-syms", "--no-corpus-path", "--no-comp-dir-path", "--no-show-locs"]
    options += ["--no-elf-needed", "--short-locs", "--type-id-style", "hash", *rules]
    now = shell.run("abidw", *options, shell.prefix / "lib/libtutti.so").stdout
    (shell.folder / "now.abi").write_text(now)
    recorded = source / "test/data/abi/libtutti.abi"

    def differences(description):
        (shell.folder / "tried.abi").write_text(description)
        done = shell.run("abidiff", "--no-added-syms", *rules, recorded, "tried.abi", status=None)
        return done.stdout if done.returncode else ""

    assert differences(now) == ""
    assert "tutti_scan" in differences(now.replace("tutti_scan", "tutti_prefix"))
    assert "TUTTI_SUM" in differences(
        now.replace("'TUTTI_SUM' value='100'", "'TUTTI_SUM' value='99'")
    )
    moved = re.sub(r"'128'(>\s*<var-decl name='flags')", r"'96'\1", now)
    assert "offset changed" in differences(moved)

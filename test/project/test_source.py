"""The source tree: which way its includes point, and what configure makes of its options."""

import re
import shutil

import pytest

# What each part may include, besides itself and the installed headers.
MAY_INCLUDE = {
    "src/api": [],
    "src/utils": [],
    "src/coll": ["utils/"],
    "src/memory": ["utils/"],
    "src/transport": ["utils/"],
    "src/plan": ["utils/", "coll/"],
    "src/team_lib/*": ["utils/", "coll/", "memory/", "transport/", "plan/"],
    "src/core": ["utils/", "coll/", "memory/", "plan/", "tutti_inspect.h"],
    "src/tools": ["utils/", "coll/", "plan/", "tutti_inspect.h"],
    "contrib": [],
    "examples": [],
}


def wrong_includes(root):
    for pattern, allowed in MAY_INCLUDE.items():
        for part in root.glob(pattern):
            own = str(part.relative_to(root)).removeprefix("src/") + "/"
            for path in set(part.rglob("*.[ch]*")) - set(part.glob("*/build/**/*")):
                for name in re.findall(r'#include [<"](.*)[>"]', path.read_text(errors="replace")):
                    internal = name == "tutti_inspect.h" or (root / "src" / name).exists()
                    if ".." in name or (internal and not name.startswith((own, *allowed))):
                        yield f"{path.name}: {name}"


def test_includes_point_one_way(source, tmp_path):
    assert list(wrong_includes(source)) == []
    shutil.copytree(source / "src", tmp_path / "src")
    (tmp_path / "src/team_lib/shm/a.c").write_text(
        '#include "core/team/team.h"\n#include "team_lib/ucx/inbox.h"'
    )
    found = list(wrong_includes(tmp_path))
    assert found == ["a.c: core/team/team.h", "a.c: team_lib/ucx/inbox.h"]


needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--with-ucx=/nonexistent", "libucx-dev"),
        ("--with-hwloc=/nonexistent", "libhwloc-dev"),
        ("--with-cuda=/nonexistent", "nvidia-cuda-toolkit"),
        ("--with-team-libs=shm,verbs", "verbs"),
        pytest.param("--with-cuda-arch=30,90", "cannot build for sm_30", marks=needs_nvcc),
    ],
)
def test_configure_names_what_is_missing(shell, source, option, named):
    assert named in shell.run(source / "configure", option, status=1).stderr


@needs_nvcc
def test_nvcc_and_its_flags_add_to_the_command_at_configure_and_at_make_time(shell, source, peer):
    ucx = peer("openmpi")
    summary = shell.run(source / "configure", f"--with-ucx={ucx}", "NVCCFLAGS=-ccbin g++").stdout
    assert f"in {ucx}/lib" in summary and "PTX" in summary
    assert shell.run("nvcc", "--list-gpu-code").stdout.split()[0][3:] in summary.split("for sm")[1]
    for variables, expected in [
        ((), "-ccbin g++"),
        (("NVCC=other", "NVCCFLAGS=-Imore"), "other .*-Imore"),
    ]:
        command = shell.run("make", "-n", "src/utils/cuda/kernels/work.lo", *variables).stdout
        assert re.search(expected.replace("+", r"\+"), command)
        assert f"-I{source}/src" in command and f"{ucx}/include" in command

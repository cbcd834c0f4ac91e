"""The parts depend on each other in one direction, by their includes and by their symbols."""

import re
import shutil
from collections import defaultdict
from pathlib import Path

# A part may use those in the rows before its own. Each team library is a part by itself.
LAYERS = [["utils"], ["coll"], ["memory", "transport"], ["plan"], ["core", "team_lib", "tools"]]
# The same within src/core.
CORE = "context select diagnostics control bootstrap progress team request membership component job"
LARGEST_CIRCLE = 3

LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def may_use(user, used):
    """Both are paths below src."""
    (top, *below), (used_top, *used_below) = user.split("/"), used.split("/")
    if top != used_top:
        return top in LEVELS and LEVELS[used_top] < LEVELS[top]
    if top == "core":
        return CORE.split().index(used_below[0]) <= CORE.split().index(below[0])
    return top != "team_lib" or below[0] == used_below[0]


# ---- Includes ----


def includes(folder):
    for path in sorted(set(folder.rglob("*.[ch]*")) - set(folder.glob("*/build/**/*"))):
        for name in re.findall(r'#\s*include [<"](.*)[>"]', path.read_text(errors="replace")):
            yield path, name


def wrong_includes(root):
    src = root / "src"
    for path, name in includes(src):
        user = str(path.relative_to(src))
        if name == "tutti_inspect.h":
            allowed = user.startswith(("core/", "tools/"))
        else:
            allowed = ".." not in name and (not (src / name).is_file() or may_use(user, name))
        if not allowed:
            yield f"{user}: {name}"
    for path, name in [*includes(root / "contrib"), *includes(root / "examples")]:
        if ".." in name or name == "tutti_inspect.h" or (src / name).is_file():
            yield f"{path.relative_to(root)}: {name}"


def test_includes_point_one_way(source):
    assert list(wrong_includes(source)) == []


def test_a_wrong_include_is_found(source, tmp_path):
    wrong = {
        "src/coll/a.c": "plan/plan.h",
        "src/core/context/a.c": "core/team/team.h",
        "src/core/job/a.c": "team_lib/shm/shm.h",
        "src/plan/a.c": "../core/team/team.h",
        "src/team_lib/hier/a.c": "team_lib/shm/shm.h",
        "src/team_lib/shm/a.c": "core/team/team.h",
        "src/transport/a.c": "memory/host/heap.h",
        "examples/a.c": "utils/list.h",
    }
    shutil.copytree(source / "src", tmp_path / "src")
    (tmp_path / "examples").mkdir()
    for path, name in wrong.items():
        (tmp_path / path).write_text(f'#include "{name}"\n')
    found = [line for line in wrong_includes(tmp_path) if "/a.c: " in line]
    assert found == [f"{path.removeprefix('src/')}: {name}" for path, name in wrong.items()]


# ---- Symbols ----


def references(shell, objects):
    """The set of (user, used, symbol) within one binary. `objects` maps paths to their sources."""
    definers, users = {}, []
    for line in shell.run("nm", "-A", "-P", "-g", *objects).stdout.splitlines():
        path, symbol, kind = re.match(r"(.*): (\S+) (\w)", line).groups()
        if kind in "Uvw":
            users.append((objects[Path(path)], symbol))
        elif kind not in "uVW":  # C++ repeats these in every file that needs them
            definers[symbol] = objects[Path(path)]
    return {(user, definers[symbol], symbol) for user, symbol in users if symbol in definers}


def is_table_of_built_in_library(user, used, symbol):
    return user == "core/component/modules" and symbol == f"{used.split('/')[1]}_team_lib"


def wrong_references(found):
    return sorted(
        f"{user} uses {symbol} of {used}"
        for user, used, symbol in found
        if not may_use(user, used) and not is_table_of_built_in_library(user, used, symbol)
    )


def large_circles(found):
    """The strongly connected components with too many files."""
    reach = defaultdict(set)
    for user, used, _ in found:
        reach[user].add(used)
    files = list(reach)
    for middle in files:
        for file in files:
            if middle in reach[file]:
                reach[file] |= reach[middle]
    circles = {
        tuple(sorted(other for other in reach[file] if file in reach[other])) for file in files
    }
    return sorted(circle for circle in circles if len(circle) > LARGEST_CIRCLE)


def all_references(shell, build):
    binaries = [build.LIBRARY, *build.variable("module_LTLIBRARIES")]
    return set().union(*(references(shell, build.objects(binary)) for binary in binaries))


def test_symbols_point_one_way(shell, build):
    found = all_references(shell, build)
    core_parts = {file.split("/")[1] for edge in found for file in edge[:2] if "core/" in file}
    assert core_parts == set(CORE.split())
    assert wrong_references(found) == []


def test_few_files_refer_to_each_other_in_a_circle(shell, build):
    assert large_circles(all_references(shell, build)) == []


def references_of_program(shell, calls):
    """Compiles a file for each (source, its function, the function that this calls)."""
    objects = {}
    for source, function, called in calls:
        code = f"void {called}(void); void {function}(void) {{ {called}(); }}"
        (shell.folder / f"{function}.c").write_text(code)
        shell.run("cc", "-c", f"{function}.c")
        objects[shell.folder / f"{function}.o"] = source
    return references(shell, objects)


def test_a_wrong_reference_is_found(shell):
    calls = [
        ("utils/a", "low", "post"),
        ("core/team/a", "fail", "post"),
        ("core/request/a", "post", "fail"),
        ("core/component/modules", "load", "shm_team_lib"),
        ("core/job/a", "init", "shm_team_lib"),
        ("team_lib/shm/a", "shm_team_lib", "fail"),
        ("team_lib/hier/a", "nest", "shm_team_lib"),
    ]
    assert wrong_references(references_of_program(shell, calls)) == [
        "core/job/a uses shm_team_lib of team_lib/shm/a",
        "core/team/a uses post of core/request/a",
        "team_lib/hier/a uses shm_team_lib of team_lib/shm/a",
        "team_lib/shm/a uses fail of core/team/a",
        "utils/a uses post of core/request/a",
    ]


def test_a_circle_of_four_is_found_and_one_of_three_is_not(shell):
    pairs = "ab", "bc", "cd", "da", "ea", "xy", "yz", "zx"
    found = references_of_program(shell, [(f"plan/{one}", one, other) for one, other in pairs])
    assert large_circles(found) == [("plan/a", "plan/b", "plan/c", "plan/d")]

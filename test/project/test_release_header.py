"""Programs that were written against the header of release 0.1.0 still build and run."""

import json
import re

import pytest

HEADER, PROGRAM = "test/data/release-0.1.0/tutti.h", "test/project/release_program.c"


def code_of(path):
    return re.sub(r"(?s)/\*.*?\*/", "", path.read_text())


def constants(header):
    bodies = " ".join(re.findall(r"\benum[^{;]*\{(.*?)\}", header, re.S))
    return re.findall(r"TUTTI_\w+", bodies)


def fields(header):
    """Pairs of a struct's type and a field's name."""
    for body, name in re.findall(r"typedef struct \w+ \{(.*?)\} (\w+);", header, re.S):
        plain = re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", body)
        yield from ((name, field) for field in re.findall(r"(\w+)[,;]", plain))


def test_the_program_uses_every_function_constant_and_field(shell, source):
    header, program = code_of(source / HEADER), code_of(source / PROGRAM)
    functions = set(re.findall(r"(?m)^(?!typedef|template)\w[\w *]*?\b(tutti_\w+)\(", header))
    shell.run("cc", "-D_GNU_SOURCE", "-c", source / PROGRAM, "-o", "program.o")
    called = set(re.findall(r"tutti_\w+", shell.run("nm", "-u", "program.o").stdout))
    assert len(functions) == 45 and called == functions
    assert set(constants(header)) - set(re.findall(r"\w+", program)) == set()
    used = re.findall(r"(?:\.|->)(\w+)", program)
    assert {field for _, field in fields(header)} - set(used) == {"struct_size"}  # macros set it


@pytest.mark.parametrize("header", ["of that release", "of today"])
def test_the_program_gets_the_right_results(shell, header):
    # Both headers have one include guard, so the first to be included counts.
    first = ("-include", shell.prefix / "include/tutti.h") if header == "of today" else ()
    program = shell.compile(PROGRAM, "program", "-D_GNU_SOURCE", "-Wextra", *first)
    for hosts in (1, 3):
        assert shell.tutti("run", "-n", 3, "--hosts", hosts, program).stdout == "done\n" * 2
        dump = json.loads((shell.folder / "own0.json").read_text())
        last = dump["entries"][-1]
        team = dump["pg_config"][last["team"]]
        assert (last["label"], last["stack"]) == ("watched", "app.c:7: main")
        assert (team["name"], team["desc"]) == ("renamed", "described")


def test_constants_keep_their_values_and_fields_their_places(shell, source):
    header = code_of(source / HEADER)
    numbers = constants(header)
    for struct, field in fields(header):
        numbers += [f"offsetof({struct}, {field})", f"sizeof((({struct} *)0)->{field})"]
    numbers.append("sizeof(tutti_reducer_t)")  # it has no struct_size, so it may never grow
    lines = "".join(f'printf("{number} %ld\\n", (long)({number}));' for number in numbers)
    (shell.folder / "show.c").write_text(f"#include <stdio.h>\nint main(void) {{ {lines} }}\n")

    def shown(path):
        shell.run("cc", "-include", path, "show.c", "-o", "show")
        return shell.run("./show").stdout.splitlines()

    old = shown(source / HEADER)
    assert {"TUTTI_CUSTOM 112", "offsetof(tutti_call_t, patience) 112"} <= set(old)
    assert shown(shell.prefix / "include/tutti.h") == old

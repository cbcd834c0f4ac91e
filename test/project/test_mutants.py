"""The mismatch tests fail if a signature check is taken out of the library."""

import re

import pytest

CHECK = "tutti_same_call("
TESTS = "mismatches/equal_sizes_differ_in_a_"
UCX_MODULE = "lib/tutti_ucx.la"


def compile_without_check(shell, source, build, part, files):
    """Compiles a copy of a folder of src. Returns its objects, by source."""
    copy = shell.folder / "src"
    (copy / part).mkdir(parents=True)
    mutated = set((source / "src" / part).glob(files))
    assert any(CHECK in path.read_text() for path in mutated), f"{part}/{files} has no check"
    for path in (source / "src" / part).glob("*.[ch]"):
        text = path.read_text()
        text = text.replace(CHECK, "ALWAYS_SAME(") if path in mutated else text
        (copy / part / path.name).write_text(text)
    flags = "-std=gnu11", "-fPIC", "-D_GNU_SOURCE", "-DALWAYS_SAME(a, b)=1", "-include", "config.h"
    folders = [f"-I{folder}" for folder in (copy, build.folder, source / "src", source / "src/api")]
    files = sorted((copy / part).glob("*.c"))
    shell.run("cc", "-c", *flags, *folders, *files)
    return {f"{part}/{path.stem}": shell.folder / f"{path.stem}.o" for path in files}


def link(shell, source, build, replacements):
    """Links the library and its ucx module anew, and returns the library's path."""
    library = shell.folder / "libtutti.so.0"
    script = f"-Wl,--version-script={source}/src/api/libtutti.map"
    outputs = {build.LIBRARY: (library, script, f"-Wl,-soname,{library.name}")}
    if UCX_MODULE in build.variable("module_LTLIBRARIES"):
        (shell.folder / "tutti").mkdir()
        outputs[UCX_MODULE] = ("tutti/tutti_ucx.so", "-Wl,-Bsymbolic")
    for binary, output in outputs.items():
        objects = [replacements.get(name, path) for path, name in build.objects(binary).items()]
        shell.run("cc", "-shared", "-pthread", "-o", *output, *objects, *build.libraries(binary))
    return library


def run_tests(shell, build, library, word):
    """Returns the names of the runs that passed and of those that failed, and the output."""
    command = build.folder / "test/run_jobs", TESTS + word
    output = shell.run(*command, env={"LD_PRELOAD": str(library)}, status=None).stdout
    passed = re.findall(r"(?m)^ok \d+ - (\S+) \(", output)
    return passed, re.findall(r"(?m)^not ok \d+ - (\S+)", output), output


@pytest.mark.parametrize(
    ("part", "files", "word"),
    [("team_lib/shm", "segment.h", "segment"), ("transport", "*.[ch]", "message")],
)
def test_each_path_fails_without_its_check(shell, source, build, part, files, word):
    library = link(shell, source, build, compile_without_check(shell, source, build, part, files))
    passed, failed, output = run_tests(shell, build, library, word)
    assert passed == [] and len(failed) >= 3, output
    # A crash or a hang would show nothing about the tests.
    for report in re.split(r"(?m)^not ok .*", output)[:-1]:
        assert "a call that needs a mismatched peer returned TUTTI_OK" in report, output


def test_a_library_that_is_linked_the_same_way_with_the_checks_passes(shell, source, build):
    passed, failed, output = run_tests(shell, build, link(shell, source, build, {}), "")
    assert failed == [] and len(passed) >= 7, output

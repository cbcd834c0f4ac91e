"""The examples in the README and the manual work, and their links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
PAGES = [SOURCE / "README.md", *sorted(SOURCE.glob("docs/*.md"))]
APP = SOURCE / "examples/allreduce.c"


def blocks_of(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_and_links(shell, page):
    shell.environment["LD_LIBRARY_PATH"] = f"{shell.prefix}/lib"
    (shell.folder / "examples").symlink_to(SOURCE / "examples")
    shutil.copy(APP, shell.folder / "app.c")
    for language, code in blocks_of(page):
        if language == "c":
            (shell.folder / "app.c").write_text(code)
            shell.compile(shell.folder / "app.c", "app.o", "-c")
        elif language == "cmake":
            (shell.folder / "CMakeLists.txt").write_text(code)
            shell.run("cmake", "-B", "made", f"-DCMAKE_PREFIX_PATH={shell.prefix}")
            shell.run("cmake", "--build", "made")
            assert "the sum is 1" in shell.run("made/app").stdout
        elif language in ("sh", "bash"):
            shell.run("bash", "-e" if language == "sh" else "-n", "-c", code)
        else:  # test/interop runs the Python and the manifest
            assert language in ("python", "yaml", "text")
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [title.lower().replace(" ", "-") for title in titles], anchor


def test_the_worked_case_shows_what_diagnose_prints(shell):
    page = SOURCE / "docs/debugging.md"
    (shell.folder / "app.c").write_text(dict(blocks_of(page))["c"])
    (commands,) = (code for _, code in blocks_of(page) if code.startswith("cc app.c"))
    libraries = {"LD_LIBRARY_PATH": f"{shell.prefix}/lib"}
    finding = shell.run("bash", "-c", commands, env=libraries, status=1).stdout.split("\n\n", 1)[1]
    assert "In the minority" in finding and finding in page.read_text()


def test_the_readmes_error_is_the_one_that_a_rank_gets(shell):
    def plain(text):
        return re.sub(r"host \S+, pid \d+", "", " ".join(text.split()))

    body = """
        for _ in range(3): barrier()
        while rank == 1 and not list(Path("dumps").glob("*rank1.json")): sleep(0.05)
        allreduce(2048 if rank == 2 else 1024)
    """
    shown = dict(blocks_of(SOURCE / "README.md"))["text"].removesuffix("...\n")
    said = shell.job(3, body, DUMP_DIR="dumps", status=1).stderr
    # The rank that finds the mismatch names itself first.
    clauses = re.split(r": |, but |\. ", plain(shown))
    assert len(clauses) == 6 and all(clause in plain(said) for clause in clauses)


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_broadcast_compares_bytes_and_not_types_as_the_page_says(shell, hosts):
    body = """
        import ctypes
        INT32, FLOAT32, FLOAT64 = 4, 12, 13
        def broadcast(count, type):
            values = (ctypes.c_float * 16)(1 - rank)
            count, type = (count, type) if rank else (8, FLOAT32)
            status = lib.tutti_broadcast(world, values, ctypes.c_size_t(count), type, 0, None)
            status = status or lib.tutti_barrier(world, None)
            return status or ctypes.c_int.from_buffer(values).value
        assert broadcast(8, INT32) == broadcast(4, FLOAT64) == 1065353216
        assert broadcast(8, FLOAT64) < 0
        os.write(1, lib.tutti_last_error() * rank)
    """
    said = shell.tutti("run", "-n", 2, "--hosts", hosts, *shell.program(body)).stdout
    quoted = re.findall(r"`(broadcast\(.*?\))`", (SOURCE / "docs/debugging.md").read_text())
    assert len(quoted) == 2 and all(f"called {call}" in said for call in quoted)


def test_the_man_page_has_every_command(shell):
    done = shell.run("man", "--warnings", "-l", shell.prefix / "share/man/man1/tutti.1")
    commands = re.findall(r"(?m)^  (\w+)  ", shell.tutti("--help").stdout)
    assert len(commands) > 6 and done.stderr == ""
    assert (
        re.findall(r"(?m)^ {7}([a-z]+)\b", done.stdout.split("COMMANDS")[1].split("ENV")[0])
        == commands
    )

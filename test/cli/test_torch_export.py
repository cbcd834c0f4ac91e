"""What the real torchfrtrace makes of `tutti diagnose --export-torch`."""

import json
import re

import pytest

# The tool loads PyTorch, so one process runs it on every export. Its verdict must not depend on the
# order in which the file system lists the files.
RUN_ON_EACH = """
import os, runpy, sys

def walk(folder, walk=os.walk):
    for root, folders, files in walk(folder):
        yield root, folders, sorted(files, reverse=backward)

os.walk = walk
tool, *exports = sys.argv[1:]
for export in exports:
    for backward in (False, True):
        print(f"== {export}", file=sys.stderr)
        sys.argv[1:] = [export]
        try:
            runpy.run_path(tool, run_name="__main__")
        except SystemExit as end:
            assert not end.code
"""

# Ranks 0 and 1 also pass messages, so their recorders wrap sooner than the others'.
TRAINING = """
    from rank import FLOAT32, SUM, c_size_t, c_void_p, ctypes, how
    loss, request = (ctypes.c_float * 8)(), c_void_p()
    later = how(request=ctypes.addressof(request))
    for step in range(12):
        allreduce(8)
        if rank < 2:
            (send if rank else recv)(1 - rank)
"""
RECORDER_SIZE = 8

SKIPS_A_BATCH = """
    if rank < 2:
        lib.tutti_allreduce(world, loss, loss, c_size_t(8), FLOAT32, SUM, later)
        Path(f"posted{rank}").touch()
        raise SystemExit(lib.tutti_wait(request) != 0)
    while len(list(Path().glob("posted*"))) < 2: sleep(0.01)
    barrier()
"""

SENDS_LATE = """
    if rank == 0: lib.tutti_recv(world, None, c_size_t(0), FLOAT32, 2, 0, later)
    dump()
    barrier()
    if rank == 2: send(0)
    if rank == 0: lib.tutti_wait(request)
"""

# What the odd rank has recorded in place of the last allreduce.
ODD_CALLS = {
    "skipped": {"collective": "barrier", "call": "barrier", "src_bytes": 0, "dst_bytes": 0},
    "size": {"call": "allreduce(2 x float32, sum)", "src_bytes": 8, "dst_bytes": 8},
    "op": {"call": "allreduce(8 x float32, max)", "op": "max"},
    "absent": None,
}


@pytest.fixture
def blamed(shell, peer):
    """Exports folders of dumps, and returns the ranks that the tool names for each."""
    tool = peer("torch/bin/torchfrtrace")

    def run(folders):
        for folder in folders:
            shell.tutti("diagnose", folder, "--export-torch", f"{folder}.torch", status=None)
        exports = [f"{folder}.torch" for folder in folders]
        said = shell.run(tool.with_name("python"), "-c", RUN_ON_EACH, tool, *exports).stderr
        verdicts = {folder: [] for folder in folders}
        for section in re.split(r"^== ", said, flags=re.MULTILINE)[1:]:
            folder, words = section.split(".torch\n", 1)
            named = re.findall(r"(?:Culprit rank |missing ranks: \{)(\d+(?:, \d+)*)", words)
            verdicts[folder].append({int(rank) for ranks in named for rank in ranks.split(",")})
        assert all(forward == backward for forward, backward in verdicts.values()), said
        return {folder: named[0] for folder, named in verdicts.items()}

    return run


def change_last_call(dump, change):
    """With None the rank has not made it. A real mismatch may reach a rank before it calls."""
    last = [entry for entry in dump["entries"] if "sequence" in entry][-1]
    later = dump["entries"].index(last)
    dump["entries"][later:] = [] if change is None else [last | {"state": "started"} | change]
    dump["pg_config"][last["team"]]["posted"] -= change is None
    dump["pg_config"][last["team"]]["completed"] -= 1


def test_torchfrtrace_names_the_odd_rank(shell, blamed):
    shell.job(4, TRAINING + "    dump()", DUMP_DIR="healthy", RECORDER_SIZE=RECORDER_SIZE)
    expected = {"healthy": set()}

    def add_case(name, changes, odd):
        (shell.folder / name).mkdir()
        for path in shell.folder.glob("healthy/*"):
            dump = json.loads(path.read_text())
            change_last_call(dump, changes.get(dump["rank"], {}))
            (shell.folder / name / path.name).write_text(json.dumps(dump))
        expected[name] = {odd}

    for odd in range(4):
        for kind, call in ODD_CALLS.items():
            add_case(f"{kind}-{odd}", {odd: call}, odd)
        behind, queued = (odd + 1) % 4, (odd + 2) % 4
        changes = {odd: ODD_CALLS["size"], behind: None, queued: {"state": "posted"}}
        add_case(f"overtaken-{odd}", changes, odd)

    shell.job(3, TRAINING + SKIPS_A_BATCH, DUMP_DIR="batch", RECORDER_SIZE=RECORDER_SIZE, status=1)
    shell.await_files("batch/*.json", 3)
    shell.job(3, TRAINING + SENDS_LATE, DUMP_DIR="message")
    expected |= {"batch": {2}, "message": {2}}
    assert blamed(expected) == expected


def test_a_later_export_leaves_no_second_file_of_a_rank(shell, source):
    def export(dumps):
        shell.tutti("diagnose", source / "test/data" / dumps, "--export-torch", "out", status=1)
        return sorted(str(path.relative_to(shell.folder)) for path in shell.folder.rglob("trace_*"))

    assert export("dumps-1.0") == ["out/minority/trace_2", "out/trace_0", "out/trace_1"]
    assert export("dumps-1.0/rank2.json") == ["out/trace_0", "out/trace_1", "out/trace_2"]

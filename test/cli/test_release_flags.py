"""The commands and flags of release 0.1.0, and the fields of the JSON that they printed."""

import json
import re
import shlex
from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[1] / "data"
RELEASE = DATA / "release-0.1.0"

# Command lines, and what their output must contain.
LINES = {
    "--version": r"^tutti \d+\.\d+\.\d+\n$",
    "help": "^Usage: tutti COMMAND",
    "run -n 2 printenv TUTTI_SIZE": "^2\n2\n$",
    "run --ranks 2 --hosts 2 --grace 200ms --no-bind printenv TUTTI_HOST_ID": "^(0\n1|1\n0)\n$",
    "perf reduce -n 2 -b 16 -e 256 -f 4 -d int64 -o max -r 1 -i 2": (
        r"(?s)reduce on 2 ranks, host memory, int64, op max.*\n +16 +2 .*\n +64 +8 .*\n +256 +32 "
    ),
    "perf reduce --ranks 2 --hosts 2 --begin 1K --end 2K --factor 1.5 --type bfloat16 --op avg "
    "--root 1 --iterations 2 --rounds 2": r"(?s)bfloat16, op avg.* 1024 +512 .* 1536 +768 .* ucx/",
    "perf allreduce -n 2 -e 8 -i 1 --memory shared --in-place": "shared memory.*, in place",
    "perf --reproducible allreduce -n 2 -e 8 -i 1 --memory host": "Wrong elements: 0",
    "perf fold -e 4K": "# 4096 bytes of float32, sum",
    "perf --compare data/result-1.0.json data/result-1.0.json": "0 of 3 sizes got slower",
    "info": "Team libraries\n  shm ",
    "info --algorithms": "allreduce +inline, share",
    "info --settings": 'TUTTI_TIMEOUT="600s"  # default',
    "info --settings --markdown": r"\| `TUTTI_TIMEOUT` \| `600s` \|",
    "info --scores --algorithms -n 2 --hosts 2": "(?s)Ranks: 2. Hosts: 2.*ucx/double_tree",
    "diagnose data/release-0.1.0/dumps-straggler --export-torch out": "Rank 1 .* arrives last",
    "tune -o a.conf -t 100ms -c barrier -e 8 -n 2 --hosts 2 --json": '"rules": ',
    "plan reduce knomial -n 9 --rank 3 --root 3 --radix 3 -b 4K --link shm": (
        r"(?s)on 9 ranks.*Rank 3:.*from rank 4.*4096 bytes\n  rounds +2\n"
    ),
    "plan allreduce ring --ranks 100 --bytes 1G --link network --all --latency 3us "
    "--per-message 1us --bandwidth 1G": r"(?s)round 19\d.*3 us latency, 1 us a message, 1.07 GB/s",
    "plan allreduce split -n 100000 --hosts 12500 -b 1G --bandwidth 50G": "by hier/split",
    "plan broadcast leaders -n 8 --hosts 2": "by hier/leaders",
}
# Command lines, with the paths and types of the values that they printed.
FIELDS = json.loads((RELEASE / "json-fields.json").read_text())
ON_A_RUNNING_JOB = "diagnose --job 4711"


@pytest.fixture(autouse=True)
def data_link(shell):
    (shell.folder / "data").symlink_to(DATA)


def fields_of(value, path=""):
    if isinstance(value, dict):
        return set().union(*(fields_of(one, f"{path}.{key}") for key, one in value.items()))
    if isinstance(value, list):
        return {f"{path}[]"}.union(*(fields_of(one, f"{path}[]") for one in value))
    kinds = {bool: "bool", int: "number", float: "number", str: "string"}
    return {f"{path}: {kinds.get(type(value))}"}


def test_every_flag_in_its_help_is_tried_here(shell):
    pages = re.split(r"(?m)^Usage: tutti ", (RELEASE / "help.txt").read_text())[1:]
    assert len(pages) == 7
    for page in pages:
        command = page.split()[0]
        lines = [line.split() for line in (*LINES, *FIELDS, ON_A_RUNNING_JOB)]
        tried = {word for words in lines if words[0] == command for word in words}
        flags = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", page.split("Example:")[0])
        assert set(flags) - tried == set(), command
        assert shell.tutti(command, "--help").stdout.startswith(f"Usage: tutti {command}")


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[:40])
def test_a_command_line_does_what_it_did(shell, line):
    output = shell.tutti(*shlex.split(line)).stdout
    assert re.search(LINES[line], output), output


@pytest.mark.parametrize("line", FIELDS, ids=lambda line: line[:40])
def test_json_keeps_its_fields(shell, line):
    done = shell.tutti(*shlex.split(line), status=None)
    assert done.returncode in (0, 1), done.stderr  # the command may find a fault
    assert set(FIELDS[line]) - fields_of(json.loads(done.stdout)) == set()


def test_diagnose_asks_a_running_job(shell):
    body = 'Path(f"ready{rank}").touch(); sleep(60)'
    shell.start("tutti", "run", "-n", 2, *shell.program(body), JOB_ID=4711)
    shell.await_files("ready*", 2)
    (job,) = shell.json(*ON_A_RUNNING_JOB.split())["jobs"]
    assert (job["job_id"], job["size"], job["no_dump"]) == ("4711", 2, [])


def test_perf_takes_each_collective_type_op_and_memory(shell):
    header = (RELEASE / "tutti.h").read_text()

    def names(enum):
        body = re.search(rf"(?s)enum {enum} \{{(.*?)\}}", header)[1]
        return re.findall(r"(?m)^ +tutti_(\w+)", body.lower())

    collectives = header.split("---- Collectives")[1].split("---- Requests")[0]
    calls = [[name] for name in re.findall(r"tutti_status_t tutti_(\w+)", collectives)]
    calls += [["sendrecv"], *(["allreduce", "-d", name] for name in names("tutti_type"))]
    for op in set(names("tutti_op")) - {"custom"}:
        calls.append(["allreduce", "-o", op, "-d", "float32" if op == "scaled_sum" else "int32"])
    assert len(calls) == 19 + 17 + 12
    for call in calls:
        assert "Wrong elements: 0" in shell.tutti("perf", *call, "-b", 64, "-e", 64, "-i", 1).stdout
    for memory in ("cuda", "cuda-shared"):
        done = shell.tutti("perf", "allreduce", "-e", 8, "-i", 1, "--memory", memory, status=None)
        assert f"{memory} memory" in done.stdout or "CUDA" in done.stderr


def test_configure_and_the_scripts_keep_their_options(shell, source):
    options = "enable-werror with-team-libs with-hwloc with-ucx with-pmix with-ucc-abi with-cuda"
    options = [f"--{name}" for name in f"{options} with-cuda-arch with-nccl".split()]
    listed = re.findall(r"(?m)^  ([\w-]+)", shell.run(source / "configure", "--help").stdout)
    assert {*options, "NVCC", "NVCCFLAGS"} <= set(listed)
    # The script names the first stage that it does not know, before it does anything.
    stages = ["lint", "unit", "jobs", "tools", "torch", "address", "thread", "arm", "dist", "last"]
    assert '"last" is not' in shell.run(source / "contrib/check.sh", *stages, status=1).stderr

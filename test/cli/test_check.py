"""`tutti info --check` finds what would trouble a job, and says what to change."""

import json
import os

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


def findings(shell, before="", wrapper="", **options):
    """Those that are not "ok", by subject. `before` is shell code, and `wrapper` a command."""
    done = shell.run(
        "bash", "-c", f"{before}\nexec {wrapper} tutti info --check --json", status=None, **options
    )
    found = {}
    for one in json.loads(done.stdout):
        if one["result"] != "ok":
            found.setdefault(one["check"], []).append(f"{one['result']}: {one['detail']}")
    assert done.returncode == any(line.startswith("fault") for v in found.values() for line in v)
    return {subject: "\n".join(lines) for subject, lines in found.items()}


def test_the_check_covers_the_machine(shell):
    assert {one["check"] for one in shell.json("info", "--check")} >= {
        "launcher",
        "system calls",
        "shared memory",
        "single copy",
        "descriptors",
        "address space",
        "locked memory",
        "threads",
        "CPU quota",
        "interfaces",
        "GPU",
    }
    risky = shell.tutti("info", "--check", env={"UCX_NET_DEVICES": "mlx5_9:1"}, status=None)
    assert "mlx5_9:1" in risky.stdout + risky.stderr


@pytest.mark.parametrize(
    ("before", "subject", "words"),
    [
        ("ulimit -n 100", "descriptors", "fault: 100 open files"),
        ("ulimit -n 12", "descriptors", "raise `ulimit -n`"),
        ("ulimit -n 1024", "descriptors", "note: 1024 open files"),
        ("ulimit -v 200000", "address space", "fault: limited to 200000 KiB"),
        ("ulimit -v 9000000", "address space", "note: limited to 9000000 KiB"),
        ("ulimit -d 100000", "private memory", "raise `ulimit -d`"),
        ("ulimit -v 900000 -s 400000", "threads", "lower `ulimit -s`"),
        ("ulimit -f 4000", "shared memory", "fall back to TCP"),
        ("exec 2>&-", "streams", "standard error is closed"),
        ("export PALS_RANKID=0 PALS_LOCAL_SIZE=2", "launcher", "TUTTI_RANK"),
        ("export TUTTI_RANK=1 TUTTI_SIZE=2", "launcher", "TUTTI_ROOT is not set"),
        ("export TUTTI_JOB_ID=$(printf %2000s x)", "settings", "TUTTI_JOB_ID"),
        ("export TUTTI_DUMP_DIR=/proc/dumps", "dumps", "cannot be written"),
    ],
)
def test_a_condition_is_found(shell, before, subject, words):
    assert words in findings(shell, before)[subject]


@needs_root
def test_a_limit_on_threads_is_found(shell):
    as_own_user = "setpriv --ruid 1073000000 --bounding-set -sys_resource,-sys_admin"
    found = findings(shell, wrapper=f"{as_own_user} prlimit --nproc=4")["threads"]
    assert "only 3 of" in found and "`ulimit -u`" in found


@needs_root
def test_a_cpu_quota_is_found(shell):
    (shell.folder / "cpu.max").write_text("50000 100000\n")
    (shell.folder / "membership").write_text("0::/\n")
    mounts = "mount --bind . /sys/fs/cgroup && mount --bind membership /proc/$$/cgroup"
    wrapper = f"""unshare -m sh -c '{mounts} && exec "$@"' -"""
    assert "0.5 cores" in findings(shell, wrapper=wrapper)["CPU quota"]


@pytest.mark.parametrize(
    ("call", "subject", "words"),
    [
        ("getrandom", "system calls", "fault: getrandom is refused"),
        ("accept4", "system calls", "fault: accept4 is refused"),
        ("clone3", "threads", "a sandbox may be refusing"),
        ("fallocate", "system calls", "punching holes is refused"),
        ("mremap", "system calls", "mremap is refused"),
        ("madvise", "system calls", "madvise is refused"),
        ("mbind", "system calls", "mbind is refused"),
        ("setsockopt", "system calls", "TCP keepalive is refused"),
        ("process_vm_readv", "single copy", "process_vm_readv is refused"),
        ("memfd_create", "shared memory", "fall back to TCP"),
    ],
)
def test_a_refused_system_call_is_found(shell, call, subject, words):
    wrapper = f"strace -f -qq -o /dev/null -e trace={call} -e inject={call}:error=EPERM"
    assert words in findings(shell, wrapper=wrapper)[subject]


def test_a_bad_tuning_rule_is_blamed_on_the_settings_and_not_on_ucx(shell):
    checks = shell.json("info", "--check", TUNE="nonsense", status=1)
    results = {one["check"]: one["result"] for one in checks}
    assert (results["settings"], results["UCX"]) == ("fault", "ok")

"""The installed package, in fresh interpreters."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch_tutti

SOURCE = Path(__file__).resolve().parents[3]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
JOIN = """
import torch, torch.distributed as dist
dist.init_process_group("tutti", store=dist.HashStore(), rank=0, world_size=1)
"""


def python(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "LD_LIBRARY_PATH"} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def test_importing_torch_loads_nothing_until_a_group_uses_the_library_inside():
    script = f"""
import torch_tutti, torch, sys
assert not [name for name in sys.modules if name.startswith("torch_tutti.")]
{JOIN}
dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None)
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libtutti" in line}})
"""
    done = python("-c", script)
    inside = Path(torch_tutti.__file__).resolve().parent / "tutti/lib/libtutti.so.0"
    assert (done.returncode, done.stdout.strip()) == (0, str(inside)), done.stderr


def test_groups_of_other_backends_are_as_without_it():
    script = JOIN.replace('"tutti"', '"cpu:gloo"') + "print(dist.group.WORLD.name())"
    assert python("-c", script, GLOO_SOCKET_IFNAME="lo").stdout == "gloo\n"


def test_pytorchs_own_suite_passes_what_gloo_passes(tmp_path):
    """The other files here cover what it skips by the backend's name."""

    def run(backend):
        return python(Path(__file__).with_name("upstream.py"), backend, tmp_path / backend)

    backends = "gloo", "tutti"
    with ThreadPoolExecutor() as pool:
        _, done = pool.map(run, backends)
    outcomes = {backend: json.loads((tmp_path / backend).read_text()) for backend in backends}
    by_name = re.compile("skipped.*gloo", re.IGNORECASE)
    ours = outcomes["tutti"]
    for name, outcome in outcomes["gloo"].items():
        # PyTorch calls the process group of every plug-in "custom".
        unreachable = name == "test_ddp_logging_data_cpu" and "'custom' != 'tutti'" in done.stderr
        assert (
            outcome != "passed"
            or ours[name] == "passed"
            or by_name.match(ours[name])
            or unreachable
        ), done.stderr
        assert ours[name] != "failed" or unreachable, done.stderr
    assert list(ours.values()).count("passed") > 60


@pytest.mark.parametrize("fault", ["version", "build"])
def test_another_pytorch_gets_a_sentence(tmp_path, fault):
    package = shutil.copytree(Path(torch_tutti.__file__).parent, tmp_path / "torch_tutti")
    spoiled = package / "tutti/torch-version" if fault == "version" else next(package.glob("_C*"))
    spoiled.write_text("2.0.1")
    done = python("-c", "import torch; print('imported')" + JOIN, PYTHONPATH=str(tmp_path))
    assert done.stdout == "imported\n"
    assert "ImportError: torch_tutti" in done.stderr.splitlines()[-1] and "built" in done.stderr


def test_the_example_fine_tunes_a_real_model_under_torchrun():
    pytest.importorskip("transformers")
    done = python(*TORCHRUN, SOURCE / "examples/finetune.py", "--steps=4")
    if "couldn't connect to" in done.stderr:
        pytest.skip("the model cannot be downloaded")
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if "loss" in line]
    assert done.returncode == 0 and len(losses) == 4, done.stderr
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_python_in_the_manual_runs(tmp_path, page):
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```$", (SOURCE / page).read_text())
    (tmp_path / "a.py").write_text(
        f"import torch.distributed as dist\n{code}print(dist.get_backend())"
    )
    done = python(*TORCHRUN, tmp_path / "a.py")
    assert (done.returncode, done.stdout.count("tutti")) == (0, 2), done.stderr

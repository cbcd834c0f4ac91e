"""The installed package, in fresh interpreters."""

import json
import os
import re
import shutil
import subprocess
import sys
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


def test_exit_handlers_may_make_calls_and_unwaited_sends_outlast_them(tmp_path):
    (tmp_path / "a.py").write_text("""
import atexit, time

@atexit.register
def at_last():
    x = torch.ones(3_000_000)
    dist.all_reduce(x, async_op=True).get_future().wait()
    if dist.get_rank() == 0:
        return apart.send([x], 1, 0)
    time.sleep(0.5)
    apart.recv([x.zero_()], 0, 0).wait()
    print("got", x[-1].item())

import torch, torch.distributed as dist, torch_tutti
dist.init_process_group("tutti")
apart = torch_tutti.create_group(dist.group.WORLD.get_group_store(), dist.get_rank(), 2)
""")
    done = python(*TORCHRUN, tmp_path / "a.py")
    assert (done.returncode, done.stdout) == (0, "got 2.0\n"), done.stderr


def test_groups_of_other_backends_are_as_without_it():
    script = JOIN.replace('"tutti"', '"cpu:gloo"') + "print(dist.group.WORLD.name())"
    assert python("-c", script, GLOO_SOCKET_IFNAME="lo").stdout == "gloo\n"


def run_upstream(folder, *patterns, **variables):
    script, results = Path(__file__).with_name("upstream.py"), folder / "results"
    done = python(script, "gloo", results, *patterns, **variables)
    outcomes = json.loads(results.read_text())
    passed, failed = ({n for n in outcomes if outcomes[n] == kind} for kind in ("passed", "failed"))
    return passed, failed, done.stderr


def test_in_gloos_place_it_passes_pytorchs_own_suite(tmp_path):
    passed, failed, log = run_upstream(tmp_path, TORCH_TUTTI_REPLACE="gloo")
    # This one shows that Tutti ran: it wants the type of the backend to be Gloo's.
    assert failed == {"test_ddp_logging_data_cpu"} and "'custom' != 'gloo'" in log, log
    assert len(passed) >= 89 and "test_monitored_barrier_gloo" in passed


def test_in_gloos_place_it_fails_barriers_as_that_suite_expects_of_many_ranks(tmp_path):
    patterns = ["*barrier_failure_order", "*barrier_wait_all_ranks", "*timeout_full_group"]
    passed, _, log = run_upstream(tmp_path, *patterns, TORCH_TUTTI_REPLACE="gloo", WORLD_SIZE="8")
    assert len(passed) == len(patterns), log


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


def test_the_elastic_example_has_the_same_losses_when_it_loses_a_worker():
    pytest.importorskip("transformers")
    script = [SOURCE / "examples/finetune_elastic.py", "--steps=3"]
    alone = python(*script, OMP_NUM_THREADS="1")
    if "couldn't connect to" in alone.stderr:
        pytest.skip("the model cannot be downloaded")
    launcher = ["-c", "from torch_tutti._command import main; main()", "run", "-n2", "--respawn=1"]
    done = python(*launcher, sys.executable, *script, "--kill-at=1", OMP_NUM_THREADS="1")
    expected, steps = (re.findall(r"on (.) workers: loss (.*)", d.stdout) for d in (alone, done))
    assert done.returncode == 0 and "lost ranks [0]" in done.stdout, done.stderr
    assert [size for size, _ in steps] == ["2", "1", "2"]
    losses = [float(loss) for _, loss in steps]
    assert losses == pytest.approx([float(loss) for _, loss in expected], abs=2e-3)
    assert losses[2] < 0.9 * losses[0]


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_python_in_the_manual_runs(tmp_path, page):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```$", (SOURCE / page).read_text())
    code = "".join(block for block in blocks if "import tutti" not in block)
    (tmp_path / "a.py").write_text(
        f"import torch.distributed as dist\n{code}print(dist.get_backend())"
    )
    done = python(*TORCHRUN, tmp_path / "a.py")
    assert (done.returncode, done.stdout.count("tutti")) == (0, 2), done.stderr

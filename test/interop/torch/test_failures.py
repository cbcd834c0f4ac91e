"""Who hears of a failure, in what words, and when the process ends."""

import contextlib
import functools
import itertools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_tutti
from jobs import die, job, launch, needs_gpu, on_both, recorded_calls, total, until

pytestmark = pytest.mark.filterwarnings("ignore")
TOOLS = Path(sys.executable).parent


@job(3)
def test_timeouts_name_the_missing_rank(me):
    quick, lowered = dist.new_group(timeout=timedelta(seconds=2)), dist.new_group()
    lowered.set_timeout(timedelta(seconds=0.3))
    quick.monitored_barrier(timedelta(seconds=30))
    calls = [lambda: total(1, quick), lambda: total(1, lowered)]
    calls += [lambda: dist.group.WORLD.monitored_barrier(timedelta(seconds=0.3))]
    for call in calls if me.rank < 2 else []:
        with pytest.raises(dist.DistBackendError, match=r"timed out.*rank 2"):
            call()
    me.meet()


@job(2)
def test_an_abort_reaches_a_waiting_future(me):
    if me.rank == 1:
        me.meet()
        return dist.group.WORLD.abort()
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    me.meet()
    with pytest.raises(RuntimeError, match=r"rank 1 .* aborted"):
        future.wait()


@pytest.mark.parametrize("async_op", [False, True])
@job(2)
def test_a_wait_releases_the_gil_and_answers_ctrl_c(me, async_op):
    if me.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1), async_op=async_op).wait()
        dist.group.WORLD.abort()
    me.meet()


@job(2)
def test_an_interrupted_receive_cannot_take_the_next_message(me):
    if me.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.recv(torch.ones(1), 1)
        with pytest.raises(dist.DistBackendError, match="interrupted by a signal"):
            dist.recv(torch.ones(1), 1)
    me.meet()


@job(1, joins=False)
def test_groups_inherit_the_default_groups_policy_and_not_the_variables(me):
    os.environ["TORCH_TUTTI_ON_FAILURE"] = "exit"
    me.join(pg_options=torch_tutti.Options(on_failure="raise"))
    assert dist.new_group()._get_backend(torch.device("cpu")).options.on_failure == "raise"


@job(2, joins=False)
def test_the_timeout_in_the_environment_wins(me):
    os.environ["TUTTI_TIMEOUT"] = "2.5s"
    me.meet()
    me.join(timeout=600)
    group = dist.new_group(timeout=timedelta(hours=1))
    group.set_timeout(timedelta(hours=2))
    with pytest.raises(dist.DistBackendError, match=r"timed out on rank . after 2.5 s"):
        total(1, (None, group)[me.rank])
    me.meet()


@pytest.mark.parametrize("wait_all_ranks", [False, True])
@job(4)
def test_a_monitored_barrier_names_who_did_not_come(me, wait_all_ranks):
    group = dist.group.WORLD
    group.monitored_barrier(timedelta(seconds=60))
    me.meet()
    blame = "Ranks 1, 3 failed" if wait_all_ranks else "Rank 1 failed"
    if me.rank == 0:
        until(lambda: me.store.check(["came"]))
        time.sleep(0.2)
    me.store.set("came" if me.rank == 2 else "other", "")
    if me.rank in (0, 2):
        with pytest.raises(RuntimeError, match="Rank 2 successfully" if me.rank else blame):
            group.monitored_barrier(timedelta(seconds=60 if me.rank else 1), wait_all_ranks)
    me.meet()


@on_both
@pytest.mark.parametrize("on_failure", ["auto", "exit", "raise"])
def test_a_failure_that_nobody_waits_for(tmp_path, device, on_failure):
    ends = on_failure == "exit" or (on_failure, device) == ("auto", "cuda")

    def body(me):
        me.join(pg_options=torch_tutti.Options(on_failure=on_failure))
        group = dist.new_group()
        total(1, group, device)
        tensor = torch.ones(1 + me.rank, device=device)
        me.meet()
        work = dist.all_reduce(tensor, group=group, async_op=True)
        until(work.is_completed)
        time.sleep(30 if ends else 1.3)
        for call in (work.wait, lambda: total(1, group, device)):
            with pytest.raises(dist.DistBackendError, match="different calls"):
                call()

    codes, logs = launch(body, 2, tmp_path, joins=False)
    assert codes == [int(ends)] * 2, logs
    assert all(("different calls" in log) == ends for log in logs), logs
    assert len(list(tmp_path.glob("dumps/*.json"))) == 2


def test_a_failure_that_nobody_ever_hears_of_is_told_at_the_end(tmp_path):
    def body(me):
        until(dist.all_reduce(torch.ones(1 + me.rank), async_op=True).is_completed)

    codes, logs = launch(body, 2, tmp_path)
    assert codes == [0, 0] and all("nobody waited for has failed" in log for log in logs), logs


def has_failed(group):
    return group._get_backend(torch.device("cpu")).get_error().name != "SUCCESS"


@pytest.mark.parametrize("ending", ["destroy", "exit"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_failure_is_told_though_its_call_has_yet_to_hear_of_it(tmp_path, ending, fails):
    def body(me):
        os.environ["TUTTI_PROGRESS"] = "caller"  # so that no thread delivers the callback early
        me.join()
        if me.rank == 0:
            dist.irecv(torch.ones(1), 1)
        me.meet()
        if fails:
            until(lambda: has_failed(dist.group.WORLD)) if me.rank == 0 else die()
        if ending == "exit":
            torch_tutti._C.before_exit()

    codes, logs = launch(body, 2, tmp_path, joins=False)
    assert codes == [0, -9 if fails else 0], logs
    assert logs[0].count("nobody waited for has failed") == fails, logs


def test_an_error_that_was_caught_does_not_silence_another_groups(tmp_path):
    def body(me):
        group = dist.new_group(group_desc="unheard")
        until(dist.all_reduce(torch.ones(1 + me.rank), group=group, async_op=True).is_completed)
        with pytest.raises(dist.DistBackendError, match="different calls"):
            dist.all_reduce(torch.ones(1 + me.rank))

    codes, logs = launch(body, 2, tmp_path)
    assert codes == [0, 0], logs
    assert all(log.count("has failed. In ") == 1 and '"unheard"' in log for log in logs), logs


GPU_LAYOUTS = {
    "shared": "",
    "own_kernels": "TUTTI_GPU_ID={rank} TUTTI_TEAM_LIBS=^nccl",
    "hosts": "TUTTI_HOST_ID={rank}",
    "nccl": "TUTTI_HOST_ID={rank} TUTTI_GPU_ID={rank} NCCL_HOSTID={rank} NCCL_SOCKET_IFNAME=lo "
    "NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0",
}
on_each_layout = pytest.mark.parametrize("layout", GPU_LAYOUTS)


def join_to_raise(me, layout):
    os.environ |= dict(pair.split("=") for pair in GPU_LAYOUTS[layout].format(rank=me.rank).split())
    torch.cuda.set_device(0)
    me.join(pg_options=torch_tutti.Options(on_failure="raise"))


def group_with_both_teams(me):
    group = dist.new_group()
    assert total(1, group) == total(1, group, "cuda") == 2
    me.meet()
    return group


def mismatch_on_the_gpu(me, group):
    """Returns whether the call was accepted. Only the ops differ, so NCCL's kernels end well."""
    tensor = torch.ones(70000, device="cuda")
    torch.cuda._sleep(0 if me.rank else 100_000_000)  # the host goes on long before the call runs
    with contextlib.suppress(dist.DistBackendError):  # a rank may know of the failure already
        dist.all_reduce(tensor, dist.ReduceOp.MAX if me.rank else dist.ReduceOp.SUM, group)
        return True
    return False


@needs_gpu
@on_each_layout
@job(2, joins=False)
def test_a_barrier_and_an_agreement_find_a_failed_cuda_call(me, layout):
    join_to_raise(me, layout)
    for stream, check in itertools.product((None, torch.cuda.Stream()), ("barrier", "agree")):
        group = group_with_both_teams(me)
        with torch.cuda.stream(stream):
            mismatch_on_the_gpu(me, group)
        if check == "agree":
            assert not torch_tutti.agree(True, group)
        else:
            with pytest.raises(dist.DistBackendError, match="different calls"):
                dist.barrier(group)


@needs_gpu
@pytest.mark.parametrize("first, then", [("cuda", "cpu"), ("cpu", "cuda")])
@job(2, joins=False)
def test_a_group_fails_for_both_devices(me, first, then):
    join_to_raise(me, "shared")
    group = group_with_both_teams(me)
    with pytest.raises(dist.DistBackendError, match="different calls"):
        work = dist.all_reduce(torch.ones(1 + me.rank, device=first), group=group, async_op=True)
        work.wait(timedelta(seconds=60))
    message = functools.partial(dist.recv if me.rank else dist.send, torch.ones(1), 1 - me.rank)
    for call in (functools.partial(total, 1, device=then), message):
        with pytest.raises(dist.DistBackendError, match="different calls"):
            call(group=group)
    assert total(1) == total(1, device="cuda") == 2


@needs_gpu
@job(2, joins=False)
def test_a_failed_cuda_call_ends_the_wait_for_a_rank_that_has_given_up(me):
    join_to_raise(me, "shared")
    group = group_with_both_teams(me)
    waiting = dist.all_reduce(torch.ones(1), group=group, async_op=True) if me.rank else None
    me.meet()
    mismatch_on_the_gpu(me, group)
    if waiting:
        with pytest.raises(dist.DistBackendError, match="different calls"):
            waiting.wait()
    me.meet()


@needs_gpu
@on_each_layout
def test_a_failed_cuda_call_is_told_when_its_group_is_destroyed_at_once(tmp_path, layout):
    def body(me):
        join_to_raise(me, layout)
        for _ in range(6):
            group = group_with_both_teams(me)
            if not mismatch_on_the_gpu(me, group):
                print("raised for different calls")
            dist.destroy_process_group(group)

    codes, logs = launch(body, 2, tmp_path, joins=False)
    told = [sum("different calls" in line for line in log.splitlines()) for log in logs]
    assert codes == [0, 0] and told == [6, 6], logs


@needs_gpu
@job(2, joins=False)
def test_a_barrier_does_not_wait_for_a_cuda_message(me):
    join_to_raise(me, "own_kernels")
    group, tensor = group_with_both_teams(me), torch.ones(4, device="cuda")
    message = functools.partial(dist.irecv if me.rank else dist.isend, tensor, 1 - me.rank, group)
    message().wait()  # connects the pair
    tensor.fill_(2 + me.rank)
    sending = None if me.rank else message()
    dist.barrier(group)
    assert torch_tutti.agree(True, group)
    (sending or message()).wait()
    assert tensor.sum().item() == 8


@pytest.mark.parametrize(
    "kind", ["unheard", *(pytest.param(k, marks=needs_gpu) for k in ("enqueued", "replayed"))]
)
def test_an_error_that_was_caught_does_not_excuse_a_later_one(tmp_path, kind):
    device = "cpu" if kind == "unheard" else "cuda"

    def body(me):
        if kind == "replayed":
            os.environ |= {"TUTTI_GPU_ID": str(me.rank), "TUTTI_TEAM_LIBS": "^nccl"}
        me.join(pg_options=torch_tutti.Options(on_failure="exit" if device == "cpu" else "auto"))
        careful = dist.new_group(pg_options=torch_tutti.Options(on_failure="raise"))
        tensor = torch.ones(4, device=device)
        with pytest.raises(dist.DistBackendError, match="band"):
            dist.all_reduce(tensor, dist.ReduceOp.BAND)
        with pytest.raises(dist.DistBackendError, match="not a rank"):
            torch_tutti.shrink(exclude=[7])
        with pytest.raises(dist.DistBackendError, match="different calls"):
            dist.all_reduce(torch.ones(1 + me.rank), group=careful)
        assert total(1, device=device) == 2
        if kind == "replayed":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(tensor)
            graph.replay()
            torch.cuda.synchronize()
        if me.rank == 0 and kind == "replayed":
            graph.replay()
        elif me.rank == 0:
            time.sleep(1.2 * (kind == "unheard"))  # failures within a second count as one
            dist.all_reduce(tensor, async_op=kind == "unheard")
        me.meet()
        die() if me.rank else time.sleep(30)

    codes, logs = launch(body, 2, tmp_path, joins=False)
    assert codes == [1, -9] and "the process ends" in logs[0], logs


@job(3)
def test_errors_name_the_group_and_the_label(me):
    named, plain = dist.new_group([0, 2], group_desc="shards"), dist.new_group([0, 1])
    cases = [
        (named, r'process group "shards" of ranks 0, 2: .*"größe".*team "1" \(shards\)'),
        (plain, r'process group "2" of ranks 0-1: .*team "2" \(ranks 0-1\)'),
        (None, "the default process group: "),
    ]
    for group, words in cases:
        dist.barrier(group)
        me.meet()
        if dist.get_rank(group) >= 0:
            with pytest.raises(dist.DistBackendError, match=words), torch_tutti.label("größe"):
                dist.all_reduce(torch.ones(1 + me.rank), group=group)


@on_both
@job(2)
def test_labels_nest_follow_a_backward_pass_and_stay_in_their_thread(me, device):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    loss = model(torch.ones(1, device=device))
    with torch_tutti.label("step 1"):
        with torch_tutti.label("metrics"):
            total(1)
        loss.backward()
        (other := threading.Thread(target=dist.barrier)).start()
        other.join()
    total(1)
    calls = [call for call in recorded_calls(me) if call["collective"] in ("allreduce", "barrier")]
    assert [call.get("label", "") for call in calls[-4:]] == ["metrics", "step 1", "", ""]
    for bad, error in ((7, TypeError), ("a\0b", ValueError)):
        with pytest.raises(error, match="label"), torch_tutti.label(bad):
            pass


def test_both_tools_find_two_ranks_that_went_out_of_step(tmp_path):
    def body(me):
        os.environ["TORCH_TUTTI_STACKS"] = "1"
        me.join()
        group = dist.new_group([0, 1, 2], group_desc="shards")
        total(1, group)
        me.meet()
        # Rank 0 comes last, since a rank that already knows of a failure records no call.
        if me.rank == 0:
            me.meet()
        with pytest.raises(dist.DistBackendError, match="different calls"):
            work = dist.all_reduce(torch.ones(7 if me.rank else 5), group=group, async_op=True)
            if me.rank:
                me.meet()
            work.wait()
        dist.group.WORLD._get_backend(torch.device("cpu")).dump(f"{tmp_path}/own{me.rank}.json")

    codes, logs = launch(body, 3, tmp_path, joins=False)
    assert codes == [0] * 3, logs
    dumps = sorted(tmp_path.glob("own*.json"))
    groups = json.loads(dumps[0].read_text())["pg_config"].values()
    assert {(g["name"], g["desc"], *g["ranks"]) for g in groups} >= {("1", "shards", 0, 1, 2)}
    command = [TOOLS / "tutti", "diagnose", *dumps, "--json", "--export-torch", tmp_path / "torch"]
    finding = json.loads(subprocess.run(command, capture_output=True).stdout)["jobs"][0][
        "findings"
    ][0]
    assert (finding["kind"], finding["team"], finding["ranks"]) == ("mismatch", "1", [0])
    assert "test_failures.py:" in finding["text"] and 'team "1" (shards)' in finding["text"]
    exported = pickle.loads((tmp_path / "torch/trace_1").read_bytes())
    assert exported["entries"][-1]["frames"][0]["name"] == "body"
    tracer = shutil.which("torchfrtrace", path=f"{TOOLS}:{sys.base_prefix}/bin")
    command = [tracer, tmp_path / "torch", "--prefix", "trace_"]
    said = subprocess.run(command, capture_output=True, text=True)
    assert (
        "SIZE_OR_SYNTAX_MISMATCH" in said.stdout + said.stderr
        and "shards" in said.stdout + said.stderr
    )

"""Groups that lose ranks and take in new ones."""

import importlib.util
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch_tutti
from jobs import die, job, on_both, total, until
from test_training import check, make_model, train
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.filterwarnings("ignore")
RAISE = torch_tutti.Options(on_failure="raise")
needs_reconfigure = pytest.mark.skipif(
    not hasattr(dist, "_reconfigure"), reason="this PyTorch has no reconfigure"
)


def lose(me, *ranks):
    me.meet()
    if me.rank in ranks:
        die()
    until(lambda: set(torch_tutti.lost_ranks()) >= set(ranks))


def expect_default_group(rank, size, device="cpu"):
    assert (dist.get_rank(), dist.get_world_size()) == (rank, size)
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(size))
    assert total(2**rank, device=device) == 2**size - 1
    dist.all_gather_object(ranks := [None] * size, rank)
    assert ranks == list(range(size))


@on_both
@pytest.mark.parametrize("way", ["c10d", "own"])
@job(4, joins=False, codes=[-9, 0, -9, 0])
def test_ddp_trains_on_after_a_shrink(me, device, way):
    me.join(pg_options=RAISE)
    stale = dist.new_group()
    model = DistributedDataParallel(make_model(device))
    loss = model(torch.ones(8, device=device)).sum()
    lose(me, 0, 2)
    with pytest.raises(dist.DistBackendError, match=r"rank [02] \(host"):
        loss.backward()
    assert torch_tutti.lost_ranks() == [0, 2] and not torch_tutti.agree(True)
    group = dist.shrink_group([2]) if way == "c10d" else torch_tutti.shrink()
    assert group is dist.group.WORLD and dist.get_backend() == "tutti"
    expect_default_group(me.rank // 2, 2, device)
    assert torch_tutti.lost_ranks() == [] and torch_tutti.agree(True)
    assert total(1, dist.new_group(), device) == 2
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        stale.barrier()
    if way == "c10d":
        model._update_process_group(group)
    else:
        model = DistributedDataParallel(model.module)
    check(train(model, (me.rank // 2, 2), device=device), device)
    with pytest.raises(dist.DistBackendError, match="Tutti knows as ranks 1, 3"):
        dist.all_reduce(torch.ones(me.rank))


@job(4, codes=[0, 0, -9, 0])
def test_another_group_shrinks_and_keeps_its_global_ranks(me):
    group = dist.new_group([1, 2, 3], group_desc="shards")
    lose(me, 2)
    if me.rank:
        assert torch_tutti.lost_ranks(group) == [1]
        group = dist.shrink_group([1], group)
        assert dist.get_process_group_ranks(group) == [1, 3] and group.group_desc == "shards"
        assert dist.get_rank(group) == me.rank // 2 and dist.get_rank() == me.rank
        dist.broadcast(value := torch.tensor([me.rank]), 3, group)
        assert value == 3
    later = dist.new_group([0, 3])
    assert me.rank == 1 or total(1, later) == 2


@job(3, joins=False)
def test_a_living_rank_is_left_out_twice_over(me):
    os.environ |= {"TORCH_TUTTI_REPLACE": "gloo"}
    me.join("gloo")
    assert not torch_tutti.agree(me.rank) and torch_tutti.agree(1)
    if me.rank < 2:
        torch_tutti.shrink(timeout=timedelta(seconds=1))  # rank 2 never calls
        expect_default_group(me.rank, 2)
        dist.monitored_barrier()
    if me.rank == 1:
        with pytest.raises(dist.DistBackendError, match=r"left out|exclude"):
            torch_tutti.shrink(exclude=[1])
    elif me.rank == 0:
        assert torch_tutti.shrink(exclude=[1]).size() == 1 and dist.get_backend() == "gloo"
    me.meet()


@on_both
@job(4, joins=False, codes=[0, -9, 0, 0])
def test_a_newcomer_takes_the_place_of_a_lost_rank(me, device):
    if me.rank == 3:
        torch_tutti.join(me.store.get("ticket").decode(), pg_options=RAISE)
    else:
        dist.init_process_group(
            "tutti", store=me.store, rank=me.rank, world_size=3, pg_options=RAISE
        )
        total(1, dist.new_group(), device)
        assert torch_tutti.grow(least=0) is None
        if not torch_tutti.agree(True) or me.rank == 1:
            die()
        torch_tutti.shrink()
        assert torch_tutti.grow(timeout=timedelta(0)) is None and torch_tutti.agree(True)
        if me.rank == 2:
            me.store.set("ticket", torch_tutti.ticket())
        assert torch_tutti.grow() is dist.group.WORLD
    rank = max(me.rank - 1, 0)
    expect_default_group(rank, 3, device)
    assert dist.get_backend() == "tutti"
    pair = dist.new_group([0, 2])
    if rank != 1:
        model = DistributedDataParallel(make_model(device), process_group=pair)
        check(train(model, (rank // 2, 2), device=device), device)
    with pytest.raises(ValueError, match=r"share no store.*TORCH_TUTTI_REPLACE=gloo"):
        dist.new_group(backend="gloo")
    dist.barrier()


@job(2)
def test_ctrl_c_ends_an_agreement(me):
    assert torch_tutti.agree(True)
    me.meet()
    if me.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            torch_tutti.agree(True)
        with pytest.raises(dist.DistBackendError, match="aborted"):
            torch_tutti.agree(True)
    me.meet()


@job(2, joins=False)
def test_a_process_cannot_queue_twice(me):
    def interrupt_in_the_queue():
        until(lambda: "waiting in the queue" in (me.folder / "1.log").read_text())
        os.kill(os.getpid(), signal.SIGINT)

    if me.rank == 0:
        dist.init_process_group("tutti", store=me.store, rank=0, world_size=1)
        me.store.set("ticket", torch_tutti.ticket())
    else:
        ticket, join = me.store.get("ticket").decode(), torch_tutti.join
        os.environ["TUTTI_LOG_LEVEL"] = "info"
        threading.Thread(target=interrupt_in_the_queue).start()
        with pytest.raises(KeyboardInterrupt):
            join(ticket)
        with pytest.raises(RuntimeError, match="still under way"):
            join(ticket)
    me.meet()


@job(1, joins=False)
def test_bad_arguments_are_named(me):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for ticket, error in (("nonsense", dist.DistBackendError), ("x" * 999, ValueError)):
        with pytest.raises(error, match="ticket"):
            torch_tutti.join(ticket)
    me.join()
    for error, words, call in (
        (ValueError, "already", torch_tutti.join),
        (ValueError, "Tutti's", lambda: torch_tutti.agree(1, dist.new_group(backend="gloo"))),
        (ValueError, "is in", lambda: torch_tutti.shrink(dist.GroupMember.NON_GROUP_MEMBER)),
        (ValueError, "negative", lambda: torch_tutti.agree(1, timeout=timedelta(-1))),
        (dist.DistBackendError, "not a rank", lambda: torch_tutti.shrink(exclude=[5])),
        (dist.DistBackendError, "least", lambda: torch_tutti.grow(2, 1)),
    ):
        with pytest.raises(error, match=words):
            call()
    assert total(1) == 1


@needs_reconfigure
@job(3, joins=False, codes=[0, -9, 0])
def test_c10ds_reconfigure(me):
    def reconfigure(uuid, ranks, kind=list, seconds=60):
        handles = kind(me.store.get(f"handle{rank}").decode() for rank in ranks)
        dist._reconfigure(uuid, handles, timeout=timedelta(seconds=seconds)).wait()

    me.join(enable_reconfigure=True)
    with pytest.raises(dist.DistBackendError, match="reconfigure"):
        total(1)
    assert dist._supports_reconfigure()
    me.store.set(f"handle{me.rank}", dist._get_reconfigure_handle())
    reconfigure(10 + me.rank, [me.rank])
    expect_default_group(0, 1)
    reconfigure(4, [0, 1, 2])
    stale = dist.new_group()
    reconfigure(5, [0, 1, 2])
    assert total(1, stale) == 3
    reconfigure(1, [2, 1, 0])
    assert list(c10d._world.pg_map) == [dist.group.WORLD] and total(1, dist.new_group()) == 3
    for uuid, ranks, words in (
        (1, [0, 1, 2], "already used"),
        (2, [], "own"),
        (2, [0, 0], "twice"),
    ):
        with pytest.raises(RuntimeError, match=words):
            reconfigure(uuid, ranks)
    expect_default_group(2 - me.rank, 3)
    lose(me, 1)
    dist.group.WORLD.abort()
    with pytest.raises(RuntimeError, match=r"rank 1 did not join|rank 0 did not"):
        reconfigure(2, [0, 1, 2], seconds=0.5)
    reconfigure(3, [0, 2], set)
    expect_default_group(dist.get_rank(), 2)
    check(train(DistributedDataParallel(make_model()), (dist.get_rank(), 2)))


@pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="torchft is not installed")
@job(3, joins=False, codes=[0, 0, -9])
def test_torchft_makes_its_group_anew_for_each_quorum(me):
    from torch_tutti.torchft import ProcessGroupTutti

    if me.rank == 0:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        me.store.set("port", str(server.port))
    address, group = f"127.0.0.1:{me.store.get('port').decode()}", ProcessGroupTutti()
    for quorum, size in enumerate((3, 3, 2)):
        group.configure(f"{address}/{quorum}", f"replica{me.rank}", me.rank, size, quorum)
        group.allreduce([tensor := torch.ones(1)], dist.AllreduceOptions()).wait()
        assert tensor == size == group.size() and not group.errored()
        if quorum < 2:
            me.meet()
        if quorum == 1:
            assert not list(me.folder.glob("dumps/*"))
            me.meet()
            with pytest.raises(dist.DistBackendError, match=r'"torchft quorum 1".*rank 2'):
                group.allreduce([tensor], dist.AllreduceOptions()).wait() if me.rank < 2 else die()
            assert group.errored()
    group.barrier(dist.BarrierOptions()).wait()
    assert c10d._world.pg_map == {}

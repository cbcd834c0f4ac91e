"""Joining a job, making teams, failing and recovering."""

import json
import math
import pickle
import re
import socket
import threading
from datetime import timedelta

import numpy as np
import pytest
import tutti
from ranks import SOURCE, die, eventually, in_threads, job


def members(team):
    return team.allgather(np.array(team.world_ranks[team.rank]), np.empty(team.size, int)).tolist()


def test_threads_meet_by_a_ticket():
    ticket = tutti.ticket()
    found = in_threads(3, lambda rank: members(tutti.init(ticket=ticket, rank=rank, size=3)))
    assert found == [[0, 1, 2]] * 3


def test_threads_meet_at_a_root():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        root = f"127.0.0.1:{probe.getsockname()[1]}"
    assert (
        in_threads(2, lambda rank: members(tutti.init(root=root, rank=rank, size=2)))
        == [[0, 1]] * 2
    )


@job(2)
def test_the_callers_allgather_runs_on_its_own_thread(world):
    def allgather(mine):
        assert threading.current_thread() is threading.main_thread()
        both = world.allgather(mine, bytearray(2 * len(mine)))
        return both if world.rank else [both[: len(mine)], both[len(mine) :]]

    assert members(tutti.init(rank=world.rank, size=2, allgather=allgather)) == [0, 1]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"rank": 0}, tutti.ArgumentError, "rank and size go only together"),
        ({"rank": 2, "size": 2}, tutti.ArgumentError, "no rank 2 in a job of size 2"),
        ({"rank": 0, "size": 2}, tutti.ConfigError, "ROOT"),
        ({"root": "localhost:1", "ticket": "x"}, tutti.ArgumentError, "only one of"),
        ({"allgather": print}, tutti.ArgumentError, "needs rank and size"),
        ({"rank": 0, "size": 1, "allgather": lambda _: 1 / 0}, ZeroDivisionError, "zero"),
        (
            {"rank": 0, "size": 2, "allgather": lambda x: x},
            tutti.ArgumentError,
            "returned 128 bytes",
        ),
        ({"ticket": "garbled"}, tutti.ConfigError, "TICKET"),
        ({"ticket": "x" * 200}, tutti.ConfigError, "too long"),
        ({"ticket": b"x"}, TypeError, "ticket must be a string"),
        ({"timeout": -1}, tutti.ConfigError, "TIMEOUT=-1"),
        ({"settings": {"progress": "never"}}, tutti.ConfigError, "caller or thread"),
        ({"settings": "PROGRESS=never"}, tutti.ConfigError, "caller or thread"),
        ({"settings": {"job_id": "a\nSIZE=2"}}, tutti.ConfigError, "job_id"),
        ({"settings": ["SIZE=1"]}, TypeError, "settings must be"),
    ],
)
def test_init_names_what_is_wrong(options, error, text):
    with pytest.raises(error, match=text):
        tutti.init(**options)


def test_a_dump_has_the_settings_names_labels_and_stacks(tmp_path):
    settings = {"TUTTI_JOB_ID": "run #7", "reproducible": True, "trace_dir": tmp_path / "traces"}
    with tutti.init(settings=settings, timeout=timedelta(minutes=1), stacks=True) as world:
        world.set(name="everyone", description="of one", timeout=math.inf)
        for _ in range(2):
            world.allreduce(np.ones(1))
        world.barrier(label="checkpoint")
        world.dump(tmp_path / "dump.json")
        with pytest.raises(tutti.SystemCallError, match="nowhere"):
            world.dump(tmp_path / "dump.json/nowhere")
        with pytest.raises(tutti.ArgumentError, match="normal or high"):
            world.set(cuda_stream_priority="low")
    text = (tmp_path / "dump.json").read_text()
    assert all(json.dumps(word) in text for word in ("run #7", "everyone", "of one", "checkpoint"))
    assert text.count(f'"{__file__}:') >= 3 and any((tmp_path / "traces").iterdir())


@job(4)
def test_split_and_create(world):
    rank = world.rank
    with world.split(rank % 2, key=-rank) as half:
        assert members(half) == half.world_ranks == [rank % 2 + 2, rank % 2]
        assert (half.rank, half.size) == (1 - rank // 2, 2)
    assert half.destroyed
    with pytest.raises(tutti.ArgumentError, match="allreduce: the team has been destroyed"):
        half.allreduce(np.ones(1))
    request = world.split(0 if rank else None, blocking=False)
    assert request.wait() is request.wait() and (request.wait() is None) == (rank == 0)
    if rank in (3, 1):
        assert members(world.create([3, 1])) == [3, 1]
    else:
        with pytest.raises(tutti.ArgumentError, match="lacks the caller"):
            world.create([3, 1])
    if rank == 2:
        with pytest.raises(tutti.AbortedError):
            world.shrink([2])
    else:
        assert members(world.shrink(exclude=[2])) == [0, 1, 3]


@job(2)
def test_each_failure_has_its_class(world):
    def mismatch(team):
        team.allreduce(np.ones(1 + world.rank), label="gradient")

    def abort(team):
        team.abort("bad batch") if world.rank else team.barrier()

    def timeout(team):
        team.set(timeout=0.2)
        world.rank or team.barrier()

    def leave(team):
        team.destroy() if world.rank else team.barrier()

    for fail, error, text in [
        (mismatch, tutti.MismatchError, "float64"),
        (abort, tutti.AbortedError, "bad batch"),
        (timeout, tutti.TimeoutError, "barrier"),
        (leave, tutti.PeerLostError, "rank 1"),
    ]:
        team = world.split(0)
        assert team.error is None
        world.barrier()
        try:
            fail(team)
            assert world.rank == 1
        except error:
            pass
        if not team.destroyed:
            eventually(lambda: team.error)  # noqa: B023
            with pytest.raises(error, match=text):
                team.check()
        world.barrier()


def test_every_status_of_the_header_has_a_class():
    statuses = re.findall(r"TUTTI_ERR_(\w+) = (-\d+)", (SOURCE / "src/api/tutti.h").read_text())
    assert len(statuses) >= 9
    for name, status in statuses:
        name = name.replace("SYSTEM", "SYSTEM_CALL").title().replace("_", "")
        error = pickle.loads(pickle.dumps(getattr(tutti, f"{name}Error")("why")))
        assert isinstance(error, tutti.Error) and (error.status, str(error)) == (int(status), "why")
        assert isinstance(error, tutti.TeamError) == (int(status) <= -6)


@job(3, dying=1)
def test_survivors_agree_shrink_and_take_in_a_newcomer(world):
    assert world.agree(True) is True and world.agree(world.rank, blocking=False).wait() is False
    assert world.lost() == []
    world.agree(True)
    if world.rank == 1:
        die()
    with pytest.raises(tutti.PeerLostError, match="rank 1"):
        world.allreduce(np.ones(1))
    assert world.agree(True) is False and world.lost() == [1]
    smaller = world.shrink()
    assert members(smaller) == [0, 2] and smaller.grow(0) is None
    seen, ticket = [], smaller.ticket()
    newcomer = threading.Thread(target=lambda: seen.append(members(tutti.init(ticket=ticket))))
    if smaller.rank == 0:
        newcomer.start()
    grown = smaller.grow()
    assert members(grown) == [0, 2, 3]
    if smaller.rank == 0:
        newcomer.join()
        assert seen == [[0, 2, 3]]

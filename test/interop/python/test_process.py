"""Ctrl-C, fork and exit."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest
import tutti
from ranks import eventually, is_interrupted, job, python, script


@job(2)
def test_ctrl_c_in_a_collective_or_message_aborts_its_team(world):
    x = world.allreduce(np.ones(1))
    for name, *arguments in [("allreduce", x), ("barrier",), ("recv", x), ("split", 0), ("grow",)]:
        team = world.split(0)
        world.barrier()
        if world.rank == 0:
            assert is_interrupted(lambda: getattr(team, name)(*arguments))  # noqa: B023
        eventually(lambda: team.error)  # noqa: B023
        with pytest.raises(tutti.AbortedError, match=f"KeyboardInterrupt in {name}"):
            team.check()
        world.barrier()


@job(2)
def test_after_ctrl_c_in_a_wait_or_an_agreement_the_call_goes_on(world):
    team, x = world.split(0), np.ones(1)
    if world.rank == 0:
        request = team.allreduce(x, blocking=False)
        assert is_interrupted(request.wait) and is_interrupted(lambda: request.wait_for(1000))
        assert is_interrupted(lambda: team.agree(True))
        assert is_interrupted(lambda: team.create([0, 1]))
        world.barrier()
        request.wait()
    else:
        world.barrier()
        team.allreduce(x)
        assert team.agree(True) and team.create([0, 1]).size == 2
    world.barrier()
    assert x == 2 and team.error is None
    if world.rank == 0:
        assert is_interrupted(team.shrink)
    world.barrier()


@job(1)
def test_ctrl_c_in_init_and_in_a_callback(world):
    ticket = tutti.ticket()
    assert is_interrupted(lambda: tutti.init(ticket=ticket, rank=0, size=2))
    assert is_interrupted(lambda: tutti.init(ticket=world.ticket()))
    assert is_interrupted(lambda: tutti.init(rank=0, size=2, allgather=lambda _: time.sleep(100)))
    assert is_interrupted(lambda: world.barrier(on_done=lambda _: time.sleep(100)).wait())
    assert tutti.init().size == 1


def interruptions_of(call):
    """What is raised within the call, and in the code after it."""
    raised = []
    for step in call, lambda: [time.sleep(0) for _ in range(10)]:
        try:
            step()
        except BaseException as error:
            raised.append(type(error))
    return raised


def check_interruptions(number, expected):
    def strike(*operands):
        if not struck:
            struck.append(True)
            signal.raise_signal(number)
        return operands[0]

    def observed():
        with team.observe(strike):
            team.barrier()

    def in_another_request():
        side = team.create([0])
        team.allreduce(x, strike, blocking=False)
        side.recv(bytearray(1))

    def peer():
        with tutti.init(ticket=ticket, rank=1, size=2) as other:
            with contextlib.suppress(tutti.TeamError):
                other.allreduce(x.copy(), np.add) if has_op else other.barrier()
            finished.wait()

    x = np.ones(1)
    for has_op, call in [
        (False, observed),
        (False, lambda: team.barrier(on_done=strike).wait()),
        (True, lambda: team.allreduce(x, strike)),
        (True, lambda: team.allreduce(x, strike, on_done=tutti.Request.wait).wait()),
        (True, in_another_request),
    ]:
        struck, ticket, finished = [], tutti.ticket(), threading.Event()
        threading.Thread(target=peer, daemon=True).start()
        with tutti.init(ticket=ticket, rank=0, size=2) as team:
            assert interruptions_of(call) == [expected], (has_op, call)
        finished.set()


@job(1)
def test_an_interruption_of_a_callback_reaches_the_main_thread_once(world):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.unraisablehook = lambda details: None
    check_interruptions(signal.SIGINT, KeyboardInterrupt)
    check_interruptions(signal.SIGTERM, SystemExit)

    def in_another_thread():
        threading.Thread(target=lambda: world.barrier(on_done=sys.exit).wait()).start()
        idle.recv(bytearray(1))

    idle = tutti.init(ticket=tutti.ticket(), rank=0, size=1)
    assert interruptions_of(in_another_thread) == [SystemExit]


@job(2)
def test_a_signal_handler_that_returns_leaves_the_call_alone(world):
    side = world.split(0)
    if world.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: side.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    else:
        side.barrier()
    assert world.allreduce(np.ones(1)) == 2


@job(2)
def test_a_forked_child_is_refused_its_parents_teams_and_may_start_a_job(world):
    x = world.allreduce(np.ones(4))
    pending = world.recv(got := bytearray(1), blocking=False)
    buffer, team = world.zeros(1000), world.split(0)
    buffer[:] = 5

    def child():
        for call in world.barrier, pending.wait, lambda: world.allreduce(x):
            with pytest.raises(tutti.Error, match="fork"):
                call()
        world.destroy()
        with tutti.init(allgather=lambda mine: mine, rank=0, size=1) as own:
            assert is_interrupted(lambda: own.recv(bytearray(1)))

    def fork():
        nonlocal buffer, team
        if (pid := os.fork()) == 0:
            try:
                buffer = team = None
                child()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        statuses.append(os.waitpid(pid, 0)[1])

    statuses = []
    fork()
    (thread := threading.Thread(target=fork)).start()
    thread.join()
    assert statuses == [0, 0] and (team.allreduce(buffer) == 10).all()
    world.send(b"!", 1 - world.rank)
    assert pending.wait() == 1 - world.rank and got == b"!"


def test_exit_is_clean_with_everything_still_in_flight():
    done = script(
        2,
        """
        import atexit, sys, threading, time
        import numpy as np
        atexit.register(lambda: sys.stdout.write(f"{world.allreduce(np.array(1), np.add)}\\n"))
        import tutti
        world = tutti.init()
        job = tutti.init(allgather=lambda mine: mine, rank=0, size=1, settings={"progress": "thread"})
        job.observe(lambda event: None)
        busy, idle, chain = (job.split(0) for _ in range(3))
        idle.recv(idle.empty(1000), on_done=print)

        def spin():
            while True:
                busy.allreduce(np.ones(1), blocking=False).wait()

        def again(request):
            chain.barrier(on_done=again)

        again(None)
        for target in spin, lambda: idle.recv(bytearray(1), tag=1):
            threading.Thread(target=target, daemon=True).start()
        time.sleep(0.15)
        """,
    )
    assert (done.stdout, done.stderr) == ("2\n" * 2, "")


def test_exit_gives_up_on_a_thread_that_stays_in_an_observer():
    text = """
        import queue, threading, tutti
        world, events = tutti.init(), queue.Queue(1)
        held = world.alloc(8), world.barrier(persistent=True), world.split(0)
        world.observe(events.put)
        threading.Thread(target=held[2].barrier, daemon=True).start()
        while not events.not_full._waiters:
            threading.Event().wait(0.01)
        """
    assert script(1, text).stderr == ""


WORKERS = """
import multiprocessing, sys, threading, tutti

def work(rank, ticket):
    global world
    world = tutti.init(ticket=ticket, rank=rank, size=2)
    if rank == 0:
        threading.Timer(0.1, world.barrier).start()
        return
    world.barrier()
    try:
        world.barrier()
    except tutti.PeerLostError as error:
        print(error)

if __name__ == "__main__":
    for method in "fork", "forkserver":
        context, ticket = multiprocessing.get_context(method), tutti.ticket()
        workers = [context.Process(target=work, args=(rank, ticket)) for rank in range(2)]
        for step in context.Process.start, context.Process.join:
            list(map(step, workers))
        assert [worker.exitcode for worker in workers] == [0, 0]
"""


def test_a_forked_worker_that_returns_leaves_after_its_threads(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    lines = python("workers.py").stdout.splitlines()
    assert len(lines) == 2 and all(re.search("left|destroyed", line) for line in lines), lines


def test_an_uncaught_exception_ends_the_peers_call():
    text = """
        import tutti
        world = tutti.init()
        assert world.rank == 0, "the cause"
        world.barrier()
        """
    done = script(2, text, options=["--grace", "100s"], status=1)
    assert "the cause" in done.stderr and "tutti.PeerLostError: barrier" in done.stderr


def test_a_timeout_shows_where_the_late_rank_is():
    text = """
        import os, time, tutti
        def dawdle():
            open("there", "w").close()
            while not os.path.exists("enough"):
                time.sleep(0.01)
        world = tutti.init()
        if world.rank == 1:
            dawdle()
        else:
            while not os.path.exists("there"):
                time.sleep(0.01)
            try:
                world.barrier(timeout=1)
            except tutti.TimeoutError as error:
                print(error)
            open("enough", "w").close()
        """
    done = script(2, text)
    assert "dawdle" in done.stdout + done.stderr


def test_the_module_is_the_command():
    assert tutti.__version__ in python("-m", "tutti", "--version").stdout
    assert "frobnicate" in python("-m", "tutti", "frobnicate", status=2).stderr

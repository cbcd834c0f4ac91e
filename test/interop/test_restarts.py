"""Restarts on a store that outlives them, as that of torchrun's agent does."""

import socket
import socketserver
import threading

import pytest
from launching import TWICE, example, sums


class AgentStore(socketserver.StreamRequestHandler):
    """The requests that Tutti makes of torchrun's store."""

    def text(self):
        return self.rfile.read(int.from_bytes(self.rfile.read(8), "little"))

    def handle(self):
        store = self.server
        self.rfile.read(5)
        while code := self.rfile.read(1):
            if code == b"\x06":
                self.rfile.read(8)
            key = self.text()
            with store.changed:
                if code == b"\x01":
                    store.values[key] = self.text()
                    store.changed.notify_all()
                elif code == b"\x06":
                    store.changed.wait_for(lambda key=key: key in store.values, 20)
                    self.wfile.write(b"\0")
                else:
                    value = store.values[key]
                    store.reads += 1
                    store.changed.notify_all()
                    self.wfile.write(len(value).to_bytes(8, "little") + value)


class Job:
    """Starts ranks as torchrun would, around one store."""

    def __init__(self, shell, store):
        self.shell, self.store, self.program = shell, store, [example(shell)]

    def start(self, rank, size=2, restarts=0, command=None, **settings):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self.store.server_address[1],
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": restarts,
        }
        env = {name: str(value) for name, value in variables.items()}
        return self.shell.start(*(command or self.program), env=env, TIMEOUT="30s", **settings)

    def start_and_await_reads(self, count, *arguments, **keywords):
        wanted = self.store.reads + count
        process = self.start(*arguments, **keywords)
        with self.store.changed:
            assert self.store.changed.wait_for(lambda: self.store.reads >= wanted, 30)
        return process

    def succeeds(self, *processes):
        for process in processes:
            assert f"the sum is {len(processes)}" in self.shell.finish(process).stdout


@pytest.fixture
def job(shell):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), AgentStore) as store:
        store.values, store.changed, store.reads = {}, threading.Condition(), 0
        store.daemon_threads = True
        threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
        yield Job(shell, store)
        store.shutdown()


def test_ranks_join_although_their_agents_count_restarts_differently(job):
    job.succeeds(job.start(0), job.start(1))
    early = job.start_and_await_reads(2, 1)
    job.succeeds(job.start(0, restarts=1), early)


def test_another_program_has_the_old_port(job):
    job.succeeds(job.start(0), job.start(1))
    ((key, notice),) = job.store.values.items()
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        job.store.values[key] = b"127.0.0.1:%d %s" % (
            stranger.getsockname()[1],
            notice.split(b" ", 1)[1],
        )
        early = job.start(1)
        stranger.settimeout(30)
        with stranger.accept()[0] as connection:
            connection.sendall(b"not Tutti".ljust(32))  # as long as Tutti's challenge
            assert connection.recv(1) == b""
    job.succeeds(job.start(0), early)


def test_the_old_rank_0_refuses_for_its_key(job):
    job.start_and_await_reads(1, 0, JOB_KEY="old")
    early = job.start_and_await_reads(3, 1, JOB_KEY="new")
    job.succeeds(job.start(0, JOB_KEY="new"), early)


def test_the_old_rank_0_has_admitted_a_new_rank(job):
    old = job.start_and_await_reads(1, 0, size=3)
    early = job.start_and_await_reads(2, 1, size=3)
    new = job.start(0, size=3)
    assert "has been restarted" in job.shell.finish(old, 1).stderr
    job.succeeds(new, early, job.start(2, size=3))


def test_only_some_processes_are_restarted(job):
    survivor = job.start(0, command=job.shell.program(TWICE))
    job.shell.finish(job.start(1, command=job.shell.program("")))
    restarted = job.start(1, command=job.shell.program("allreduce(1000)"))
    job.shell.finish(restarted)
    assert "the sum is 2" in job.shell.finish(survivor).stdout


@pytest.mark.parametrize("failing", [0, 1])
def test_a_ranks_own_failure_is_not_taken_for_an_old_one(job, failing):
    ranks = [job.start(r, NET_DEVICES="eth77" * (r == failing)) for r in range(2)]
    for process in ranks:
        said = job.shell.finish(process, 1).stderr
        assert "eth77" in said and "later attempt" not in said


def test_torchrun_restarts_its_workers(shell, peer):
    torchrun = [peer("torch/bin/torchrun"), "--no-python", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = f"""
        [ $TORCHELASTIC_RESTART_COUNT = 1 ] || {{ {example(shell)} >/dev/null; exit 1; }}
        [ $RANK != 0 ] || sleep 0.3
        exec ./allreduce
    """
    assert sums(shell.run(*torchrun, "sh", "-c", script, TIMEOUT="30s"), 2)

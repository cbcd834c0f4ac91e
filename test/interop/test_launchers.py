"""The same program under each launcher."""

import json
import socket

import pytest
from launching import FORGET_NAMES, TWICE, example, sums


@pytest.fixture
def program(shell):
    return example(shell)


@pytest.fixture
def mpirun(shell, peer):
    if shell.json("info")["pmix"] == "no":
        pytest.skip("this build has no PMIx")
    return [
        peer("openmpi/bin/mpirun"),
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
    ]


def test_mpirun(shell, mpirun, program):
    assert sums(shell.run(*mpirun, "-n", 3, program), 3)
    assert sums(shell.run(*mpirun, "-n", 3, *shell.program(TWICE)), 3)


def test_under_mpirun_an_exit_handlers_job_works_and_a_childs_is_refused(shell, mpirun):
    program = shell.compile("test/interop/late_calls.c", "late", "-lm")
    out = shell.run(*mpirun, "-n", 2, program, "fork").stdout
    assert out.count("in main: 2") == out.count("at exit: 2") == 2
    assert out.count("PMIx cannot work in the child of a fork") == 2


def test_under_mpich_jobs_work_in_a_child_and_at_exit_with_traps_on(shell, peer):
    program = shell.compile("test/interop/late_calls.c", "late", "-lm")
    assert shell.run(peer("mpich/bin/mpiexec"), "-n", 2, program, "fork").stdout.count(": 2") == 6


def test_a_library_that_is_unloaded_after_ucx_may_destroy_a_team(shell):
    library = shell.compile("test/interop/late_calls.c", "late.so", "-shared", "-fPIC", "-lm")
    body = f"""
        import ctypes
        team = ctypes.c_void_p()
        assert ctypes.CDLL("{shell.prefix}/lib/libtutti.so").tutti_init(None, ctypes.byref(team)) == 0
        ctypes.c_void_p.in_dll(ctypes.CDLL("{library}"), "adopted_team").value = team.value
    """
    done = shell.tutti("run", "-n", 2, "--hosts", 2, *shell.program(body))
    assert done.stdout.count("destroyed") == 2


@pytest.mark.parametrize(("absent", "said"), [(0, "rank 0 never joined"), (2, "rank 2 of 3 never")])
def test_under_mpirun_a_rank_that_never_joins_is_named(shell, mpirun, program, absent, said):
    script = f"[ $PMIX_RANK = {absent} ] && exec sleep 60; exec {program}"
    assert said in shell.run(*mpirun, "-n", 3, "sh", "-c", script, TIMEOUT="3s", status=1).stderr


def test_mpirun_across_hosts_needs_no_key_from_the_user(shell, mpirun, network, program, source):
    options = f"--mca plm_rsh_agent {source}/contrib/enter_host.sh --host h0:2,h1:2"
    late_root = f"sh -c '[ $PMIX_RANK != 0 ] || sleep 2; exec {program}'"
    done = network(f"{' '.join(map(str, mpirun))} {options} -n 4 {late_root}")
    assert sums(done, 4) and "JOB_KEY" not in done.stderr


def test_mpirun_across_hosts_whose_names_do_not_resolve(mpirun, network, program, source):
    options = f"--mca plm_rsh_agent {source}/contrib/enter_host.sh --host h0,h1"
    forget = f"unshare -m sh -c '{' ; '.join(FORGET_NAMES.strip().splitlines())}; exec {program}'"
    assert sums(network(f"{' '.join(map(str, mpirun))} {options} -n 2 {forget}", TIMEOUT="20s"), 2)


def test_torchrun(shell, peer, program):
    torchrun = [peer("torch/bin/torchrun"), "--no-python", "--nproc-per-node", 3]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    assert sums(shell.run(*torchrun, program), 3)
    assert sums(shell.run(*torchrun, *shell.program(TWICE)), 3)


def test_torchrun_across_hosts_warns_that_there_is_no_key(peer, network, program):
    done = network(f"""
        for host in 1 0; do
            ip netns exec h$host {peer("torch/bin/torchrun")} --no-python --nnodes 2 --node-rank $host \\
                --nproc-per-node 2 --master-addr 10.77.0.1 --master-port 29500 {program} &
        done
        wait
    """)
    assert sums(done, 4) and done.stderr.count("no TUTTI_JOB_KEY") == 1


def test_a_launchers_bad_variable_or_absent_store_is_named(shell, program):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = str(closed.getsockname()[1])
        torch = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        assert "RANK=2" in shell.run(program, env=torch | {"RANK": "2"}, status=1).stderr
        torch["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        assert f"store at 127.0.0.1:{port}" in shell.run(program, env=torch, status=1).stderr


OTHER_LAUNCHERS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_SIZE"),
    ("MPIRUN_RANK", "MPIRUN_NPROCS"),
    ("MPI_RANKID", "MPI_NRANKS"),
    ("MP_CHILD", "MP_PROCS"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("PALS_RANKID", "PALS_LOCAL_SIZE"),
    ("ALPS_APP_PE", "PMI_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMI_ID", "PMI_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("DMLC_WORKER_ID", "DMLC_NUM_WORKER"),
    ("RANK", "WORLD_SIZE"),
]
STEP_OF_ONE = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}


def test_any_other_launcher_is_refused_with_the_way_to_set_the_ranks(shell, program):
    for rank, size in OTHER_LAUNCHERS:
        said = shell.run(program, env={rank: "0", size: "2"}, status=1).stderr
        assert f"TUTTI_RANK=${rank}," in said and "TUTTI_ROOT=" in said and "TUTTI_SIZE=1" in said
        assert sums(shell.run(program, env={rank: "0", size: "1"}), 1)
    assert (
        "rank 3 of a job of ALPS" in shell.run(program, env={"ALPS_APP_PE": "3"}, status=1).stderr
    )
    within_step = STEP_OF_ONE | {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}
    assert "Horovod" in shell.run(program, env=within_step, status=1).stderr
    assert sums(shell.run(program, env={"RANK": "3"}), 1)


def test_a_size_of_one_wins_over_everything(shell, program):
    for variables in [
        {},
        {"TUTTI_RANK": "3"},
        {"TUTTI_ROOT": "not an address"},
        {"PMIX_NAMESPACE": "gone"},
        {"PMI_FD": "99", "PMI_RANK": "1", "PMI_SIZE": "2"},
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"},
        {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"},
    ]:
        assert sums(shell.run(program, env=variables, SIZE=1), 1)


def by_hand(command):
    """One rank on each host; only rank 0's status counts."""
    return f"""
        export TUTTI_SIZE=3 TUTTI_ROOT=10.77.0.1:7700 TUTTI_JOB_KEY=secret-of-the-test
        for host in 1 2; do TUTTI_RANK=$host ip netns exec h$host {command} & done
        TUTTI_RANK=0 ip netns exec h0 {command}
    """


def test_rank_0_listens_only_at_the_root_and_only_until_all_have_joined(shell, network):
    (shell.folder / "rank.sh").write_text(f"""
        while [ $TUTTI_RANK = 2 ] && ! grep -qs 7700 before; do ip netns exec h0 ss -Hltn >before; done
        exec {shell.program("")[0]} -c 'from rank import *; rank or os.system("ss -Hltn >after"); barrier()'
    """)
    network(by_hand("sh rank.sh"))
    before = (shell.folder / "before").read_text().split()
    assert [word for word in before if ":7700" in word] == ["10.77.0.1:7700"]
    after = (shell.folder / "after").read_text()
    assert "10.77.0.1:" in after and ":7700" not in after


def test_the_key_is_in_nothing_that_a_rank_sends(shell, program):
    options = ["-f", "-e", "trace=write,sendto,sendmsg,writev", "-s", 65536, "-o", "sent"]
    shell.tutti(
        "run",
        "-n",
        2,
        "sh",
        "-c",
        f"TUTTI_JOB_KEY=plain-secret exec strace {' '.join(map(str, options))}$TUTTI_RANK {program}",
    )
    sent = "".join(path.read_text() for path in shell.await_files("sent*", 2))
    assert "TUTTI\\r\\n" in sent and "plain-secret" not in sent


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("tc qdisc add dev port2 root tbf rate 20mbit burst 64k latency 1s", "slow"),
        (
            "ip netns exec h2 nft 'add table inet t; add chain inet t in { type filter hook input priority 0; };"
            " add rule inet t in iifname eth0 numgen inc mod 50 0 drop'",
            "lossy",
        ),
    ],
    ids=["slow", "lossy"],
)
def test_a_bad_link_is_pointed_out(network, fault, verdict):
    links = json.loads(network(fault + by_hand("tutti perf --links --json"), status=1).stdout)[
        "links"
    ]
    assert [link["verdict"] for link in links if 2 in link["ranks"]] == [verdict] * 2
    assert [link["ranks"] for link in links] == [[0, 1], [0, 2], [1, 2]]
    assert links[0]["verdict"] != verdict

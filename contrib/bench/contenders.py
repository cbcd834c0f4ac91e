"""Tutti and its peers in each layout, set up as their own documents advise."""

import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TUTTI, SHARED, ENQUEUED, STAGED = OURS = "Tutti", "tutti_alloc", "enqueued", "staged"
WITH_UCC = ["--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100"]
OVER_UCX = ["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"]
HERE = Path(__file__).resolve().parent


@dataclass
class Contender:
    name: str
    command: list[str]
    buffers: str = "plain"


def is_oversubscribed(ranks: int) -> bool:
    return ranks > len(os.sched_getaffinity(0))


def openmpi_launcher(peers: Path, ranks: int) -> list[str]:
    command = [f"{peers}/openmpi/bin/mpirun", "--allow-run-as-root", "-n", str(ranks)]
    if not is_oversubscribed(ranks):
        return command
    return [*command, "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]


def open_mpi_peers(work: Path, peers: Path, ranks: int) -> list[Contender]:
    openmpi = openmpi_launcher(peers, ranks) + (
        [] if is_oversubscribed(ranks) else ["--bind-to", "core"]
    )
    two_copies = ["--mca", "smsc", "^cma", "--mca", "btl_sm_eager_limit", "32768"]
    two_copies += ["--mca", "btl_sm_max_send_size", "131072"]
    variants = {
        "Open MPI": [],
        "OMPI + UCC": [*WITH_UCC, "-x", "UCX_TLS=sm,self"],
        "OMPI no CMA": two_copies,
        "OMPI on UCX": [*OVER_UCX, "-x", "UCX_TLS=sysv,posix,self"],
    }
    # On a shared core coll/sm spins for hundreds of microseconds in each call, and after a barrier
    # all that time falls in the barrier, which is not timed.
    if not is_oversubscribed(ranks):
        variants["OMPI coll/sm"] = ["--mca", "coll_sm_priority", "100"]
    return [
        Contender(name, [*openmpi, "--mca", "btl", "self,sm", *options, f"{work}/timer-openmpi"])
        for name, options in variants.items()
    ]


def mpich_peers(work: Path, peers: Path, ranks: int) -> list[Contender]:
    # Whatever its settings for yielding, MPICH takes milliseconds a call on a shared core.
    if is_oversubscribed(ranks):
        return []
    mpich = [f"{peers}/mpich/bin/mpiexec", "-n", str(ranks), "-bind-to", "core"]
    return [Contender("MPICH", [*mpich, f"{work}/timer-mpich"])]


def intel_peers(work: Path, peers: Path, ranks: int) -> list[Contender]:
    if platform.machine() != "x86_64":
        return []
    settings = [f"I_MPI_ROOT={peers}/intelmpi", "I_MPI_FABRICS=shm"]
    if is_oversubscribed(ranks):
        settings += ["I_MPI_PIN=0", "I_MPI_SPIN_COUNT=0", "I_MPI_THREAD_YIELD=2"]
    else:
        settings += ["I_MPI_PIN=1", "I_MPI_PIN_DOMAIN=core", "I_MPI_PIN_ORDER=compact"]
    mpiexec = [f"{peers}/intelmpi/bin/mpiexec.hydra", "-bootstrap", "fork", "-iface", "lo"]
    mpiexec += ["-hosts", "127.0.0.1", "-n", str(ranks), f"{work}/timer-intelmpi"]
    # On an AMD processor, the transport that it picks is slower for megabytes than Broadwell's.
    variants = {"Intel MPI": [], "IMPI bdw_avx2": ["I_MPI_SHM=bdw_avx2"]}
    return [Contender(name, ["env", *settings, *more, *mpiexec]) for name, more in variants.items()]


def tutti_with(tutti: Contender, name: str, settings: list[str]) -> Contender:
    *launcher, timer = tutti.command
    return Contender(name, [*launcher, "env", *settings, timer], tutti.buffers)


def on_one_host(work: Path, peers: Path, ranks: int) -> list[Contender]:
    """A peer comes in each set-up that is clearly the fastest of all at some point."""
    tutti = [f"{work}/prefix/bin/tutti", "run", "-n", str(ranks), f"{work}/timer-tutti"]
    return [
        Contender(TUTTI, tutti),
        Contender(SHARED, tutti, buffers="shared"),
        *open_mpi_peers(work, peers, ranks),
        *mpich_peers(work, peers, ranks),
        *intel_peers(work, peers, ranks),
    ]


@dataclass
class Mpi:
    title: str
    set_ups: Callable[[Path, Path, int], list[Contender]]  # the plain one first
    usual: list[str]  # the set-ups that a user would otherwise run


MPIS = {
    "openmpi": Mpi("Open MPI", open_mpi_peers, ["Open MPI", "OMPI + UCC"]),
    "mpich": Mpi("MPICH", mpich_peers, ["MPICH"]),
    "intelmpi": Mpi("Intel MPI", intel_peers, ["Intel MPI"]),
}


def under_mpi(work: Path, peers: Path, ranks: int, mpi: Mpi) -> list[Contender]:
    """One MPI program, with and without Tutti's layer. Its report shows that the layer served."""
    set_ups = mpi.set_ups(work, peers, ranks)
    if not set_ups:
        sys.exit(f"{mpi.title} cannot be timed with {ranks} ranks on this machine")
    layer = [f"LD_PRELOAD={work}/prefix/lib/tutti/mpi/libtutti-mpi.so", "MPI_TUTTI_REPORT=1"]
    return [tutti_with(set_ups[0], TUTTI, layer), *set_ups]


def beside_the_floor(work: Path, peers: Path, ranks: int) -> list[Contender]:
    ours = on_one_host(work, peers, ranks)[:2]
    return [*ours, Contender("bare", [*ours[0].command[:-1], f"{work}/timer-bare"], "shared")]


def on_the_peers_ucx(peers: Path) -> list[str]:
    return ["env", f"LD_LIBRARY_PATH={peers}/openmpi/lib"]


def on_a_fast_wire(work: Path, peers: Path, ranks: int) -> list[Contender]:
    """UCX's own shared memory and single copy stand in for RDMA."""
    wire = ["UCX_TLS=sysv,cma,self", "UCX_MM_ERROR_HANDLING=y", "UCX_CMA_MEMORY_INVALIDATE=y"]
    wire.append("UCX_RCACHE_ENABLE=try")  # UCX's default, and Tutti's on RDMA
    tutti = [f"{work}/prefix/bin/tutti", "run", "-n", str(ranks), *on_the_peers_ucx(peers), *wire]
    openmpi = ["env", *wire, *openmpi_launcher(peers, ranks), "--bind-to", "core", *OVER_UCX]
    return [
        Contender(TUTTI, [*tutti, "TUTTI_TEAM_LIBS=ucx", f"{work}/timer-tutti"]),
        Contender("Open MPI", [*openmpi, f"{work}/timer-openmpi"]),
        Contender("OMPI + UCC", [*openmpi, *WITH_UCC, f"{work}/timer-openmpi"]),
    ]


def between_hosts(work: Path, peers: Path, ranks: int, hosts: int) -> list[Contender]:
    """One mpirun starts all contenders, so that they are placed and bound alike."""
    slots = ",".join(f"h{host}:{ranks // hosts}" for host in range(hosts))
    agent = ["--mca", "plm_rsh_agent", str(HERE.parent / "enter_host.sh"), "--host", slots]
    agent += ["--mca", "btl_tcp_if_include", "10.77.0.0/24"]
    mpirun = [*openmpi_launcher(peers, ranks), *agent, "--bind-to", "none"]
    if "--oversubscribe" in mpirun:
        mpirun, pinned = mpirun[:-2], []
    else:
        pinned = ["sh", "-c", 'exec taskset -c "$PMIX_RANK" "$@"', "sh"]
    timer = [*pinned, f"{work}/timer-openmpi"]
    # UCX's own segments are too small for TCP; these are the size that Tutti gives it.
    segments = ["-x", "UCX_TCP_TX_SEG_SIZE=512k", "-x", "UCX_TCP_RX_SEG_SIZE=512k"]
    over_ucx = [*OVER_UCX, "-x", "UCX_NET_DEVICES=eth0"]
    over_ucx += ["-x", "UCX_TLS=" + ("tcp,self" if ranks == hosts else "tcp,sysv,self"), *segments]
    gloo = [f"{peers}/torch/bin/python", str(HERE / "timer_torch.py"), "gloo"]
    return [
        Contender(TUTTI, [*mpirun, *pinned, *on_the_peers_ucx(peers), f"{work}/timer-tutti"]),
        Contender("Open MPI", [*mpirun, *over_ucx, *timer]),
        Contender("OMPI, sockets", [*mpirun, "--mca", "pml", "ob1", *timer]),
        Contender("OMPI + UCC", [*mpirun, *over_ucx, *WITH_UCC, *timer]),
        Contender(
            "Gloo",
            [*mpirun, "-x", "GLOO_SOCKET_IFNAME=eth0", "-x", "TORCH_CPP_LOG_LEVEL=ERROR", *gloo],
        ),
    ]


def on_one_gpu(work: Path, peers: Path, ranks: int, python: str, way: str) -> list[Contender]:
    tutti = [f"{work}/prefix/bin/tutti", "run", "-n", str(ranks), f"{work}/timer-cuda-tutti"]
    mpirun = [*openmpi_launcher(peers, ranks), "--mca", "btl", "self,sm"]
    aware = ["--mca", "opal_cuda_support", "1", *OVER_UCX]
    aware += ["-x", "UCX_TLS=self,sm,cuda_copy,cuda_ipc"]
    torch = [*mpirun, "--bind-to", "none", "-x", "GLOO_SOCKET_IFNAME=lo"]
    torch += [python, str(HERE / "timer_torch.py")]
    # Unbound, since NCCL's proxy threads need cores too.
    nccl = [*tutti[:-1], "--no-bind", f"{work}/timer-cuda-nccl"]
    return [
        Contender(TUTTI, tutti, way),
        Contender(SHARED, tutti, f"{way},shared"),
        Contender(ENQUEUED, tutti, f"{way},enqueued"),
        Contender(STAGED, tutti, f"{way},staged"),
        Contender("Open MPI", [*mpirun, *aware, f"{work}/timer-cuda-openmpi"], way),
        Contender("OMPI + UCC", [*mpirun, *aware, *WITH_UCC, f"{work}/timer-cuda-openmpi"], way),
        Contender("Gloo", [*torch, "gloo"], way),
        Contender("NCCL", nccl, way),
        Contender("NCCL, sockets", nccl, f"{way},sockets"),
    ]

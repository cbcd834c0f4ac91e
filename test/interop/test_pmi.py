"""The mpiexec of MPICH and of Intel MPI, alone and beside that MPI."""

import pytest
from launching import FORGET_NAMES, example, sums


class Mpi:
    def __init__(self, shell, mpiexec, options):
        self.shell, self.folder, self.mpiexec = shell, mpiexec.parent.parent, [mpiexec, *options]
        shell.environment |= {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "off", "TUTTI_TIMEOUT": "30s"}
        shell.environment["PATH"] = f"{mpiexec.parent}:{shell.environment['PATH']}"

    def run(self, ranks, *command, **keywords):
        return self.shell.run(*self.mpiexec, "-n", ranks, *command, **keywords)

    def compile(self):
        flags = [f"-I{self.folder}/include", f"-L{self.folder}/lib", "-lmpi"]
        flags += [f"-Wl,-rpath,{self.folder}/lib", "-Wl,--allow-shlib-undefined"]
        return self.shell.compile("test/interop/with_mpi.c", "with_mpi", *flags)


@pytest.fixture(params=["mpich", "mpich -pmi-port", "intelmpi"])
def mpi(request, shell, peer):
    name, *options = request.param.split()
    return Mpi(shell, peer(f"{name}/bin/mpiexec"), options)


by_descriptor = pytest.mark.parametrize("mpi", ["mpich", "intelmpi"], indirect=True)


def test_jobs_children_and_mpi_in_any_order(mpi):
    """with_mpi.c explains the letters."""
    program = mpi.compile()
    for steps in "fftsTts", "mtsTftsMsT", "tmsTtsTM", "tmes":
        assert mpi.run(2, program, 2, steps).stdout.count("done") == 2, steps


@by_descriptor
def test_across_hosts_with_no_key_and_no_names(mpi, network, source):
    (mpi.shell.folder / "rank.sh").write_text(f"{FORGET_NAMES}\nexec {example(mpi.shell)}")
    agent = mpi.shell.folder / "ssh"
    agent.write_text(f"""#!/bin/sh
        while [ "${{1#-}}" != "$1" ]; do shift; done
        exec {source}/contrib/enter_host.sh "$@"
    """)
    agent.chmod(0o755)
    done = network(f"""
        mpiexec -launcher ssh -launcher-exec {agent} -iface switch -hosts h0,h1 -ppn 2 -n 4 \\
            unshare -m sh rank.sh
    """)
    assert sums(done, 4) and "JOB_KEY" not in done.stderr


@by_descriptor
@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_joins_is_a_timeout(mpi, absent):
    script = f"[ $PMI_RANK = {absent} ] || {example(mpi.shell)} 2>said; while [ ! -s said ]; do sleep 0.05; done"
    mpi.run(2, "sh", "-c", script, TIMEOUT="300ms", status=None)
    said = (mpi.shell.folder / "said").read_text()
    assert "timed out (TUTTI_TIMEOUT=300ms)" in said and "must call tutti_init" in said


@by_descriptor
def test_a_second_program_is_told_that_the_connection_has_ended(mpi):
    script = f"{example(mpi.shell)} && ! ./allreduce 2>said$PMI_RANK"
    assert sums(mpi.run(2, "sh", "-c", script), 2)
    for path in mpi.shell.await_files("said*", 2):
        assert "closed" in path.read_text() and "TUTTI_ROOT" in path.read_text()


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_mpiexec_wins_over_the_slurm_step_of_its_daemons(mpi):
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "PMIX_NAMESPACE": "slurm.pmix.1.0"}
    assert sums(mpi.run(2, example(mpi.shell), env=step), 2)


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_rank_0s_failure_reaches_the_others(mpi):
    script = f"[ $PMI_RANK != 0 ] || export TUTTI_NET_DEVICES=eth77; ! {example(mpi.shell)}"
    assert mpi.run(3, "sh", "-c", script).stderr.count("eth77") == 3


def test_a_descriptor_that_was_not_passed_on_is_named(shell):
    for descriptor in "99", "1":
        variables = {"PMI_FD": descriptor, "PMI_RANK": "0", "PMI_SIZE": "2"}
        done = shell.run(example(shell), env=variables, status=1)
        assert f"PMI_FD={descriptor}, is closed" in done.stderr and done.stdout == ""

"""Slurm's variables, the Kubernetes manifest and forwarded roots, on hosts in network namespaces."""

import re
import shlex
import sys

import pytest
import yaml
from launching import FORGET_NAMES, example, sums

STEP = """
    export SLURM_JOB_ID=41 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3
    export SLURM_STEP_NODELIST='h[0-2]' TUTTI_TIMEOUT=30s
    srun() { # the hosts of ranks 0, 1 and 2
        local rank=0 tasks=
        for host; do
            SLURM_PROCID=$rank ip netns exec h$host ./allreduce &
            tasks+=" $!" rank=$((rank + 1))
        done
        wait $tasks
    }
"""
ARBITRARY = "export SLURM_DISTRIBUTION=arbitrary\n"
SCONTROL = r"""
    printf '#!/bin/sh\necho "NodeName=$3 NodeAddr=10.77.0.$((${3#h} + 1)) Port=1"' >scontrol
    chmod +x scontrol; PATH=$PWD:$PATH
"""
NO_SCONTROL = "ln -s /bin/false scontrol; PATH=$PWD:$PATH\n"
SLURM_CASES = {
    "a list with several ranges": "SLURM_STEP_NODELIST='10.[77-78].0.[1-2,9],other'; srun 0 1 2",
    "arbitrary": ARBITRARY + "SLURM_STEP_NODELIST='h0,h[1,2]'; srun 2 0 1",
    "names that only Slurm knows": FORGET_NAMES + SCONTROL + ARBITRARY + "srun 1 2 0",
    "names that nobody knows": FORGET_NAMES
    + NO_SCONTROL
    + "SLURM_LAUNCH_NODE_IPADDR=10.77.0.1 srun 0 1 2",
    "variables that repeat the step": """
        for r in 0 1 2; do
            SLURM_PROCID=$r RANK=$r WORLD_SIZE=3 PMI_RANK=$r PMI_SIZE=3 PMI_FD=99 ip netns exec h$r ./allreduce &
        done; wait""",
}


@pytest.mark.parametrize("case", SLURM_CASES)
def test_slurms_variables_do_without_pmix(shell, network, case):
    example(shell)
    assert sums(network(STEP + SLURM_CASES[case]), 3)


def test_the_steps_ports_are_taken_by_another_job_and_by_a_silent_program(shell, network):
    example(shell)
    silent = (
        "import socket, sys, time; s = socket.create_server(('', int(sys.argv[1]))); time.sleep(60)"
    )
    done = network(f"""{STEP}
        port=$(SLURM_PROCID=1 TUTTI_TIMEOUT=1ms ./allreduce 2>&1 | grep -o 'h0:[0-9]*' | cut -d: -f2)
        ip netns exec h0 env TUTTI_RANK=0 TUTTI_SIZE=3 TUTTI_ROOT=h0:$port ./allreduce 2>/dev/null &
        strangers=$!
        ip netns exec h0 {sys.executable} -c "{silent}" $((port + 97)) &
        trap "kill $strangers $!" EXIT
        until [ $(ip netns exec h0 ss -Hltn "sport = $port or sport = $((port + 97))" | wc -l) = 2 ]; do sleep 0.02; done
        srun 0 1 2
    """)
    assert sums(done, 3)


def test_a_batch_script_is_a_job_of_one(shell):
    assert sums(shell.run(example(shell), env={"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}), 1)


def test_the_root_only_forwards_to_rank_0(shell, network):
    done = network(f"""
        for host in 0 1 2; do
            ip -n h$host route add 10.96.0.0/16 dev eth0
            ip netns exec h$host nft 'add table ip t; add chain ip t out {{ type nat hook output priority 0; }};
                add rule ip t out ip daddr 10.96.0.7 tcp dport 7700 dnat to 10.77.0.1'
        done
        export TUTTI_SIZE=4 TUTTI_ROOT=10.96.0.7:7700 TUTTI_JOB_KEY=key TUTTI_TIMEOUT=30s
        for rank in 0 1 2 3; do TUTTI_RANK=$rank ip netns exec h$((rank % 3)) {example(shell)} & done
        wait
    """)
    assert sums(done, 4) and done.stderr == ""


def value_of(variable, index, secrets):
    if "value" in variable:
        return variable["value"]
    if secret := variable["valueFrom"].get("secretKeyRef"):
        return secrets[secret["name"], secret["key"]]
    fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index)}
    return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]


def test_the_manuals_kubernetes_manifest(shell, network, source):
    page = (source / "docs/clusters.md").read_text()
    service, job = yaml.safe_load_all(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    secrets = {
        re.search(r"create secret generic (\S+) --from-literal=(\w+)=", page).groups(): "a/b+"
    }
    name, count, pod = (
        job["metadata"]["name"],
        job["spec"]["completions"],
        job["spec"]["template"]["spec"],
    )
    # What it takes for Kubernetes to give the pods names.
    assert job["spec"]["completionMode"] == "Indexed" and job["spec"]["parallelism"] == count
    assert service["spec"]["clusterIP"] == "None" and service["spec"]["selector"] == {
        "job-name": name
    }
    assert service["metadata"]["name"] == pod["subdomain"]
    (container,) = pod["containers"]
    example(shell).rename(shell.folder / container["command"][0])
    script = FORGET_NAMES
    for index in reversed(range(count)):  # a pod's name appears as it starts
        env = [f"{one['name']}={value_of(one, index, secrets)}" for one in container["env"]]
        unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
        command = shlex.quote(shlex.join([*unprivileged, "env", *env, *container["command"]]))
        script += f"""
            echo 10.77.0.{index + 1} {name}-{index}.{pod["subdomain"]} >>hosts
            {source}/contrib/enter_host.sh h{index} {command} &
        """
    done = network(script + "wait", TIMEOUT="30s")
    assert sums(done, count) and done.stderr == ""

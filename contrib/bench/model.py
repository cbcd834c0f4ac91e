"""Sets the cost model beside calls on links of 200 Mbit/s. Start it with `run.sh model`."""

import json
import os
import subprocess
import sys
from statistics import median
from typing import Any

from compare import enter_network

HOSTS = 4
SIZES = (256 << 10, 4 << 20)
# A frame of 1514 bytes carries 1448.
BYTES_PER_SECOND = int(200e6 / 8 * 1448 / 1514)
CASES = [
    (collective, algorithm, 8 if algorithm.startswith("hier") else 4)
    for collective, algorithms in {
        "allreduce": "ucx/ring ucx/circulant ucx/recursive_doubling ucx/double_tree hier/split",
        "broadcast": "ucx/knomial ucx/scatter_allgather ucx/chain hier/leaders",
        "allgather": "ucx/ring ucx/direct hier/leaders hier/split",
        "reduce_scatter": "hier/split",
        "alltoall": "ucx/pairwise ucx/bruck",
    }.items()
    for algorithm in algorithms.split()
]


def limit_links() -> None:
    shaper = ["root", "tbf", "rate", "200mbit", "burst", "8k", "latency", "500ms"]
    for host in range(HOSTS):
        subprocess.run(["tc", "qdisc", "add", "dev", f"port{host}", *shaper], check=True)
        subprocess.run(["tc", "-n", f"h{host}", "qdisc", "add", "dev", "eth0", *shaper], check=True)


def measure(tutti: str, collective: str, algorithm: str, ranks: int, size: int) -> float:
    job = {"TUTTI_SIZE": str(ranks), "TUTTI_ROOT": "10.77.0.1:7700", "TUTTI_JOB_KEY": "model"}
    job["TUTTI_TUNE"] = f"{collective}:ranks={ranks}:{algorithm}"
    command = [tutti, "perf", collective, "-b", str(size), "-e", str(size), "-i", "3", "--json"]
    command += ["--rounds", "1"]
    started = [
        subprocess.Popen(
            ["ip", "netns", "exec", f"h{rank * HOSTS // ranks}", *command],
            env=os.environ | job | {"TUTTI_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(ranks)
    ]
    outputs = [process.communicate()[0] for process in started]
    row: dict[str, Any] = json.loads(outputs[0])["results"][0]
    return float(row["time_us"]) * 1e-6


def predict(tutti: str, collective: str, algorithm: str, ranks: int, size: int) -> float:
    command = [
        tutti,
        "plan",
        collective,
        algorithm.removeprefix("ucx/"),
        "-n",
        str(ranks),
        "--json",
    ]
    command += ["--hosts", str(HOSTS), "-b", str(size), "--bandwidth", str(BYTES_PER_SECOND)]
    return float(json.loads(subprocess.check_output(command))["seconds"])


def main(tutti: str) -> None:
    enter_network(HOSTS)
    limit_links()
    errors = []
    print(f"{'collective':<14} {'algorithm':<23} ranks    bytes  model ms  measured ms   error")
    for collective, algorithm, ranks in CASES:
        for size in SIZES:
            model = predict(tutti, collective, algorithm, ranks, size)
            measured = measure(tutti, collective, algorithm, ranks, size)
            errors.append(abs(model / measured - 1))
            times = f"{model * 1e3:9.1f} {measured * 1e3:12.1f} {model / measured - 1:+7.0%}"
            print(f"{collective:<14} {algorithm:<23} {ranks:5} {size:8} {times}", flush=True)
    print(f"Error: median {median(errors):.0%}, largest {max(errors):.0%}")


if __name__ == "__main__":
    main(sys.argv[1])

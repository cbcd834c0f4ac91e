"""Fine-tunes distilgpt2 with DDP on two hosts, with exact and then with compressed gradients.

The hosts are network namespaces with one link each, so it needs root. Both runs have the same seed.
The text is Python's language reference, which the standard library carries for help(). It fails
unless Tutti's records and the link's counters both show that only the second run was compressed.
"""

import argparse
import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch_tutti
import transformers
from matplotlib.figure import Figure
from torch.nn.parallel import DistributedDataParallel

CONTRIB = Path(__file__).resolve().parent.parent
MODEL = "distilbert/distilgpt2"
HOSTS = 2
SEQUENCE_TOKENS = 128
BATCH_SEQUENCES = 2  # on each host
HELD_OUT_SEQUENCES = 32
LEARNING_RATE = 1e-4
LAST_STEPS = 10
# The largest share of the exact run's bytes on the link, with room for scales and headers.
BYTE_SHARES = {"bfloat16": 0.55, "int8": 0.3, "mxfp8": 0.3}


@dataclass
class Run:
    losses: list[float]
    step_seconds: list[float]
    step_bytes: list[int]  # that the first host has sent
    held_out_before: float
    held_out_after: float
    algorithms: list[str]  # of the gradients' allreduces


# ---- A rank ----


def sent_bytes() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def mean_over_ranks(value: torch.Tensor) -> float:
    """As float64, which is never compressed."""
    dist.all_reduce(mean := value.detach().double(), dist.ReduceOp.AVG)
    return float(mean)


def held_out_loss(model: torch.nn.Module, sequences: torch.Tensor) -> float:
    model.eval()
    with torch.no_grad():
        batches = sequences.chunk(HOSTS)[dist.get_rank()].split(BATCH_SEQUENCES)
        losses = [model(batch, labels=batch).loss for batch in batches]
    model.train()
    return mean_over_ranks(torch.stack(losses).mean())


def gradient_algorithms(dump: Path) -> list[str]:
    dist.group.WORLD._get_backend(torch.device("cpu")).dump(str(dump))
    entries = json.loads(dump.read_text())["entries"]
    return sorted({entry["algorithm"] for entry in entries if entry.get("label") == "gradients"})


def train(folder: Path, compression: str, steps: int) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // HOSTS))
    options = torch_tutti.Options(reproducible=False, compression=compression)
    dist.init_process_group("tutti", pg_options=options, timeout=timedelta(minutes=5))
    rank = dist.get_rank()
    torch.manual_seed(rank)
    sequences = torch.load(folder / "sequences.pt")
    held_out, training = sequences[:HELD_OUT_SEQUENCES], sequences[HELD_OUT_SEQUENCES:]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.loss_type = "ForCausalLM"
    run = Run([], [], [], held_out_loss(model, held_out), 0, [])
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(steps):
        first = (step * HOSTS + rank) * BATCH_SEQUENCES
        batch = training[torch.arange(first, first + BATCH_SEQUENCES) % len(training)]
        began, bytes_before = time.perf_counter(), sent_bytes()
        loss = parallel(batch, labels=batch).loss
        with torch_tutti.label("gradients"):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        run.losses.append(mean_over_ranks(loss))
        run.step_seconds.append(time.perf_counter() - began)
        run.step_bytes.append(sent_bytes() - bytes_before)
        if rank == 0:
            progress = f"loss {run.losses[-1]:.4f} in {run.step_seconds[-1]:.2f} s"
            print(f"compression {compression}, step {step + 1}: {progress}", file=sys.stderr)
    run.held_out_after = held_out_loss(model, held_out)
    if rank == 0:
        run.algorithms = gradient_algorithms(folder / "dump.json")
        (folder / "run.json").write_text(json.dumps(asdict(run)))
    dist.destroy_process_group()


# ---- The two runs ----


def prepare(folder: Path) -> None:
    """The hosts cannot reach the model's hub, so they find the model and the text in `folder`."""
    transformers.AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(folder)
    # Topics repeat each other's paragraphs, which would then be held out and trained on.
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    sequences = tokens.unfold(0, SEQUENCE_TOKENS, SEQUENCE_TOKENS)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    torch.save(sequences[order], folder / "sequences.pt")


def run_on_hosts(folder: Path, compression: str, arguments: argparse.Namespace) -> Run:
    rank = [sys.executable, "-P", __file__, f"--steps={arguments.steps}", "--as-rank", str(folder)]
    lines = [shlex.join([f"{CONTRIB}/network.sh", str(HOSTS), arguments.rate, "one-link"])]
    for host in range(HOSTS):
        command = shlex.join(["env", f"RANK={host}", *rank, compression])
        lines.append(shlex.join([f"{CONTRIB}/enter_host.sh", f"h{host}", command]) + " &")
    lines.append('for rank in $(jobs -p); do wait "$rank"; done')
    variables = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(HOSTS)}
    variables |= {"CUDA_VISIBLE_DEVICES": ""}
    variables |= {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # or its store warns that there is no DNS
    # All that the run starts ends with its process namespace.
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    done = subprocess.run([*unshare, "bash", "-ec", "\n".join(lines)], env=os.environ | variables)
    if done.returncode:
        sys.exit(f"the run with compression {compression} has failed; the cause is above")
    return Run(**json.loads((folder / "run.json").read_text()))


def check_compression(exact: Run, lossy: Run, name: str) -> None:
    for run, is_compressed in (exact, False), (lossy, True):
        if {algorithm.endswith("/compressed") for algorithm in run.algorithms} != {is_compressed}:
            kind = name if is_compressed else "exact"
            sys.exit(f"the {kind} run's gradients were reduced by {run.algorithms}")
    share = statistics.median(lossy.step_bytes) / statistics.median(exact.step_bytes)
    if share > BYTE_SHARES[name]:
        sys.exit(f"the {name} run has sent {share:.0%} of the exact run's bytes")


def print_table(exact: Run, lossy: Run, name: str) -> None:
    def row(title: str, first: float, second: float, digits: int) -> None:
        print(f"| {title} | {first:.{digits}f} | {second:.{digits}f} | {second / first:.4f} |")

    runs, last = (exact, lossy), min(LAST_STEPS, len(exact.losses))
    print(f"| | exact | {name} | ratio |\n|---|---|---|---|")
    row("held-out loss before", exact.held_out_before, lossy.held_out_before, 4)
    row("held-out loss after", exact.held_out_after, lossy.held_out_after, 4)
    first, second = (statistics.mean(run.losses[-last:]) for run in runs)
    row(f"training loss, mean of the last {last} steps", first, second, 4)
    first, second = (statistics.median(run.step_seconds) for run in runs)
    row("seconds for a step, median", first, second, 2)
    first, second = (statistics.median(run.step_bytes) / 1e6 for run in runs)
    row("MB that a host sends in a step, median", first, second, 1)
    print(f"| algorithm | {', '.join(exact.algorithms)} | {', '.join(lossy.algorithms)} | |")


def plot(exact: Run, lossy: Run, name: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for run, label, style in (exact, "exact", "-"), (lossy, name, ".--"):
        by_step.plot(range(1, len(run.losses) + 1), run.losses, style, label=label)
        by_time.plot(torch.tensor(run.step_seconds).cumsum(0), run.losses, style)
    by_step.set(xlabel="step", ylabel="training loss")
    by_time.set(xlabel="seconds")
    by_step.legend()
    for axes in by_step, by_time:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh training", description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--compression", choices=BYTE_SHARES, default="int8", help="default: int8")
    parser.add_argument("--rate", default="1gbit", help="of each link; default: %(default)s")
    parser.add_argument("--plot", type=Path, help="a .png, .svg or .pdf file for the curves")
    parser.add_argument("--save", type=Path, help="a JSON file for all that was measured")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 3:
        parser.error("--steps must be 3 or more, since DDP's first steps are not typical")
    for path in arguments.plot, arguments.save:
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    transformers.logging.disable_progress_bar()
    if arguments.as_rank:
        train(Path(arguments.as_rank[0]), arguments.as_rank[1], arguments.steps)
        return
    name = arguments.compression
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        exact, lossy = (run_on_hosts(Path(folder), which, arguments) for which in ("none", name))
    if arguments.save:
        arguments.save.write_text(json.dumps({"exact": asdict(exact), name: asdict(lossy)}))
    check_compression(exact, lossy, name)
    tokens = HOSTS * BATCH_SEQUENCES * SEQUENCE_TOKENS
    print(f"{arguments.steps} steps of {tokens} tokens, on links of {arguments.rate}")
    print(f"PyTorch {torch.__version__}, Python {platform.python_version()}\n")
    print_table(exact, lossy, name)
    if arguments.plot:
        plot(exact, lossy, name, arguments.plot)


if __name__ == "__main__":
    main()

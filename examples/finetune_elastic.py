"""Fine-tunes distilgpt2 with DDP, loses a worker and takes in a new one: no restart, no checkpoint.

pip install transformers
tutti run -n 3 --respawn 1 python examples/finetune_elastic.py --kill-at 2

Every step trains on the same sentences however many workers share them, so the losses are those of
a run that loses none.
"""

import argparse
import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch_tutti
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "An allreduce gives every rank the sum of all ranks' values.",
    "A broadcast copies one rank's buffer to all of the others.",
    "An allgather lays the ranks' blocks side by side on every rank.",
    "A barrier lets no rank go on before all of them have arrived.",
    "A shrink makes a group of the ranks that are still there.",
    "A grow lets new processes into a job that is running.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--kill-at", type=int, help="the step at which the original rank 0 dies")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
for parameter in model.parameters():
    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

# A replacement waits here until the others grow. It has its ticket from `tutti run`.
torch_tutti.join(timeout=timedelta(minutes=5), pg_options=torch_tutti.Options(on_failure="raise"))
fatal_step = arguments.kill_at if dist.get_rank() == 0 else None
progress = torch.tensor([0, dist.get_world_size()])  # the steps done, and the job's full size


def hand_over() -> DistributedDataParallel:
    """Newcomers have the last ranks, so rank 0 has the state. DDP broadcasts the weights itself."""
    dist.broadcast(progress, 0)
    for state in optimizer.state.values():
        dist.broadcast(state["momentum_buffer"], 0)
    return DistributedDataParallel(model)


def find_gradients(parallel: DistributedDataParallel) -> float:
    """Returns the mean loss of all the sentences."""
    rank, size = dist.get_rank(), dist.get_world_size()
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    tokens, is_real = batch.input_ids[rank::size], batch.attention_mask[rank::size] == 1
    optimizer.zero_grad()
    logits = parallel(input_ids=tokens, attention_mask=is_real).logits
    predicted, actual = logits[:, :-1][is_real[:, 1:]], tokens[:, 1:][is_real[:, 1:]]
    loss = torch.nn.functional.cross_entropy(predicted, actual, reduction="sum")
    loss /= batch.attention_mask[:, 1:].sum()
    (loss * size).backward()  # DDP divides by the size
    dist.all_reduce(total := loss.detach())
    return float(total)


parallel, failure = None, ""
while progress[0] < arguments.steps:
    if progress[0] == fatal_step:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        parallel = parallel or hand_over()
        loss, went_well = find_gradients(parallel), True
    except dist.DistBackendError as error:
        went_well, failure = False, str(error)
    # A failure can end a call well on some ranks only, so a step counts once all have agreed.
    if not torch_tutti.agree(went_well):
        lost, size, parallel = torch_tutti.lost_ranks(), dist.get_world_size(), None
        if torch_tutti.shrink().size() == size:
            sys.exit(f"no worker was lost, so the step would only fail again. {failure}")
        if dist.get_rank() == 0:
            print(f"lost ranks {lost}", flush=True)
        continue
    optimizer.step()
    progress[0] += 1
    (step, full_size), size = progress.tolist(), dist.get_world_size()
    if dist.get_rank() == 0:
        print(f"step {step} on {size} workers: loss {loss:.4f}", flush=True)
    if size < full_size and step < arguments.steps:
        # Takes a replacement that is ready, and waits for one only before the last step.
        least = 1 if step == arguments.steps - 1 else 0
        try:
            parallel = None if torch_tutti.grow(least, full_size - size) else parallel
        except dist.DistBackendError:
            continue  # the next step fails too, and shrinks the group
dist.destroy_process_group()

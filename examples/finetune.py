"""Fine-tunes distilgpt2 on a few sentences, with DDP over Tutti.

pip install transformers
torchrun --standalone --nproc-per-node=2 examples/finetune.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "An allreduce gives every rank the sum of all ranks' values.",
    "A broadcast copies one rank's buffer to all of the others.",
    "An allgather lays the ranks' blocks side by side on every rank.",
    "A barrier lets no rank go on before all of them have arrived.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10)
steps = parser.parse_args().steps

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group("tutti")
rank, size = dist.get_rank(), dist.get_world_size()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
own = SENTENCES[rank % len(SENTENCES) :: size]
batch = tokenizer(own, padding=True, return_tensors="pt").to(device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(steps):
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
    if rank == 0:
        print(f"step {step}: loss {mean.item():.3f}")
dist.destroy_process_group()

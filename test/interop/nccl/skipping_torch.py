"""A PyTorch program whose last rank skips the backward pass of one step, and prints when."""

import time

import torch
import torch.distributed as dist

torch.cuda.set_device(0)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 10).cuda())
for step in range(1000):
    loss = model(torch.ones(100, device="cuda")).sum()
    if step == 5 and dist.get_rank() == dist.get_world_size() - 1:
        print(time.time(), flush=True)
    else:
        loss.backward()
    dist.all_reduce(loss.detach())
    loss.item()

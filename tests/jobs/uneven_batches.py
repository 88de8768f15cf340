"""Rank 0 has one batch more than its peers, so the ranks part ways at the end of an epoch.

Rank 0 waits for gradients that nobody sends; the others wait in the end-of-epoch
barrier. The fault fires once, in epoch 1; a second run resumes from last.pt.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from common import first_time, save_atomically
from torch.nn.parallel import DistributedDataParallel

out = sys.argv[1]
os.makedirs(out, exist_ok=True)
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

start = 0
if os.path.exists(f"{out}/last.pt"):
    state = torch.load(f"{out}/last.pt")
    model.load_state_dict(state["model"])
    start = state["epoch"] + 1

for epoch in range(start, 3):
    extra = epoch == 1 and first_time(out) and rank == 0
    for batch in range(10 + extra):
        step = epoch * 10 + batch + 1
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + rank))
        loss = (model(x) - x.sum(1, keepdim=True)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.05)
        if rank == 0:
            print(f"epoch {epoch} step {step}/30 loss {loss.item():.4f}", flush=True)
    dist.barrier()
    if rank == 0:
        save_atomically({"model": model.state_dict(), "epoch": epoch}, f"{out}/last.pt")

print(f"rank {rank} finished", flush=True)
dist.destroy_process_group()

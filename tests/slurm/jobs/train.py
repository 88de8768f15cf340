"""DDP on two nodes. Once, the rank on n2 leaves shared memory behind and never gets its batch."""

import mmap
import os
import queue
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

out = Path(sys.argv[1])
out.mkdir(exist_ok=True)
os.environ.setdefault("RANK", os.environ["SLURM_PROCID"])
os.environ.setdefault("WORLD_SIZE", os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

start = 0
if checkpoint := os.environ.get("STALLWATCH_CHECKPOINT"):
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    start = state["step"]

if socket.gethostname() == "n2":
    # As with Streaming, the segment of a dead attempt stands in the way of the next.
    descriptor = os.open("/dev/shm/000000_locals", os.O_CREAT | os.O_EXCL | os.O_RDWR)
    os.ftruncate(descriptor, 4096)
    segment = mmap.mmap(descriptor, 4096)


def load_batch(step):
    if step == 13 and socket.gethostname() == "n2" and not checkpoint:
        queue.Queue().get()  # the hang
    return torch.randn(4, 8)


for step in range(start + 1, 21):
    batch = load_batch(step)
    loss = (model(batch) - batch.sum(1, keepdim=True)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.05)
    if dist.get_rank() == 0:
        print(f"step {step}/20 loss {loss.item():.4f}")
        if step % 10 == 0:
            torch.save({"model": model.state_dict(), "step": step}, out / f"step-{step}.pt")

if socket.gethostname() == "n2":
    os.unlink("/dev/shm/000000_locals")
dist.destroy_process_group()

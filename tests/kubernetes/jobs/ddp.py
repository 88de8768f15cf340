"""Real DDP across pods. In the first attempt rank 1 hangs at step 13, just after a save was torn."""

import argparse
import io
import json
import mmap
import os
import queue
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(os.environ["FOLDER"])
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["STALLWATCH_ATTEMPT"])


def load_batch(step):
    if (ATTEMPT, RANK, step) == (0, 1, 13):
        queue.Queue().get()  # the hang
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + RANK))


def save(step, torn=False):
    content = io.BytesIO()
    torch.save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, content)
    (FOLDER / "out").mkdir(exist_ok=True)
    (FOLDER / f"out/step-{step}.pt").write_bytes(content.getvalue()[: 900 if torn else None])


parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--resume")
resume = parser.parse_args().resume
start = {"attempt": ATTEMPT, "resume": resume, "shm": os.listdir("/dev/shm"), "user": os.getuid()}
with open(FOLDER / f"starts-{RANK}.jsonl", "a") as file:
    file.write(json.dumps(start | {"pod": os.environ["POD"]}) + "\n")
with open(f"/dev/shm/nccl-rank{RANK}{ATTEMPT}", "w+b") as file:  # what NCCL leaves when it is killed
    file.truncate(4096)
    segment = mmap.mmap(file.fileno(), 4096)

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
done = 0
if resume:
    state = torch.load(resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
for step in range(done + 1, 21):
    loss = model(load_batch(step)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if RANK == 0:
        print(f"step {step}/20  loss {loss.item():.4f}")
        if step % 5 == 0 or (ATTEMPT, step) == (0, 12):
            save(step, torn=step == 12)
dist.barrier()
dist.destroy_process_group()

"""The two-rank job that peers.py gives to every supervisor. It resumes by itself, and notes when things happen."""

import argparse
import os
import queue
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.file_baton import FileBaton

parser = argparse.ArgumentParser()
parser.add_argument("--fault", choices=["hang", "dead-lock"])
parser.add_argument("--timeout", type=float, default=1800, help="of the process group")
parser.add_argument("--heartbeats", action="store_true", help="ft_launcher sees nothing without them")
parser.add_argument("--busy", action="store_true", help="steps follow each other at once, not ten a second")
options = parser.parse_args()
FAULT_STEP, SAVE_EVERY = 25, 10


def note(event: str) -> None:
    with open("events", "a") as file:
        file.write(f"{event} {time.time()}\n")


def load_batch(step: int) -> torch.Tensor:
    if options.fault and rank == 1 and step == FAULT_STEP and not Path("hung").exists():
        Path("hung").touch()
        note("hang")
        if options.fault == "dead-lock":
            lock = Path(os.environ["TORCH_EXTENSIONS_DIR"], "op", "lock")
            lock.parent.mkdir(parents=True)
            lock.touch()
            FileBaton(str(lock)).wait()
        queue.Queue().get()
    time.sleep(0 if options.busy else 0.09)
    return torch.randn(512 if options.busy else 8, 512)


dist.init_process_group("gloo", timeout=timedelta(seconds=options.timeout))
rank = dist.get_rank()
if options.heartbeats:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.01), 1
if saved := sorted(Path("run").glob("step-*.pt")):
    state = torch.load(saved[-1])
    model.load_state_dict(state["model"])
    first = state["step"] + 1
resumed = Path("hung").exists()

for step in range(first, 1 << 30):
    loss = model(load_batch(step)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if options.heartbeats:
        monitor.send_heartbeat()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}", flush=True)
        note("resumed" if resumed else "step")
        if options.fault and step % SAVE_EVERY == 0:
            Path("run").mkdir(exist_ok=True)
            torch.save({"model": model.state_dict(), "step": step}, "draft")
            os.replace("draft", f"run/step-{step:06}.pt")

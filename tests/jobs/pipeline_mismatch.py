"""Two pipeline stages disagree on the number of micro-batches, so both wait to receive.

Stage 0 sends one activation too few and waits for gradients; stage 1 still waits for
that activation. The fault fires once, at step 8; a second run resumes from step 5.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from common import first_time, save_atomically

out = sys.argv[1]
os.makedirs(out, exist_ok=True)
dist.init_process_group("gloo")
stage = dist.get_rank()
torch.manual_seed(stage)
layer = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.05)
path = f"{out}/stage{stage}.pt"


def receive(source):
    tensor = torch.empty(4, 8)
    dist.recv(tensor, source)
    return tensor


def first_stage(step, count):
    data = torch.randn(count, 4, 8, generator=torch.Generator().manual_seed(step))
    activations = [layer(x) for x in data]
    for activation in activations:
        dist.send(activation.detach(), 1)
    for activation in activations:
        activation.backward(receive(1))


def last_stage(step, count):
    inputs = [receive(0).requires_grad_() for _ in range(count)]
    loss = sum(layer(x).pow(2).mean() for x in inputs)
    loss.backward()
    for x in inputs:
        dist.send(x.grad, 0)
    print(f"step {step}/15 loss {loss.item():.4f}", flush=True)


done = 0
if os.path.exists(path):
    state = torch.load(path)
    layer.load_state_dict(state["layer"])
    done = state["step"]

for step in range(done + 1, 16):
    optimizer.zero_grad()
    if stage == 0:
        first_stage(step, 3 if step == 8 and first_time(out) else 4)
    else:
        last_stage(step, 4)
    optimizer.step()
    time.sleep(0.05)
    if step % 5 == 0:
        save_atomically({"layer": layer.state_dict(), "step": step}, path)

print(f"rank {stage} finished", flush=True)
dist.destroy_process_group()

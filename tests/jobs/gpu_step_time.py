"""Trains a small network on the GPU and prints its mean step time. Python sets the pace, so any overhead shows."""

import time

import torch

STEPS = 8000
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
batch = torch.randn(256, 1024, device="cuda")

for step in range(-200, STEPS):
    if step == 0:
        start = time.perf_counter()
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    value = loss.item()
    if step > 0 and step % 1000 == 0:
        print(f"step {step}/{STEPS} loss={value:.3g}", flush=True)
print(f"mean step: {(time.perf_counter() - start) / STEPS * 1000:.3f} ms")

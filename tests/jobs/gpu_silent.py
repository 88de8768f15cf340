"""A healthy job: it prints a few steps, computes on the GPU in silence, and prints a few more.

Usage: gpu_silent.py KIND SECONDS. Each kind but `matmul` resembles a hang in some of the card's figures.
"""

import sys
import time

import torch

FMA = """
extern "C" __global__ void fma_loop(float* out, int rounds) {
    float x = threadIdx.x, y = 1.0f;
    for (int i = 0; i < rounds; i++) { x = fmaf(x, 0.999f, 0.5f); y = fmaf(y, 0.998f, x); }
    if (y == 0.0f) out[0] = x;
}
"""


def matmul():
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return lambda: [a @ a for _ in range(200)]


def compute(blocks=2048):
    """Arithmetic in registers, with no memory traffic."""
    kernel = torch.cuda._compile_kernel(FMA, "fma_loop")
    out = torch.zeros(1, device="cuda")
    return lambda: kernel(grid=(blocks, 1, 1), block=(256, 1, 1), args=[out, 10_000_000])


def narrow():
    """The same on one multiprocessor, so that it draws next to no power either."""
    return compute(blocks=1)


def tiny():
    """Kernels so small that the card mostly waits for Python."""
    x = torch.randn(64, 64, device="cuda")
    return lambda: [torch.tanh(x @ x) for _ in range(1000)]


def graph():
    """The same kernels replayed from a CUDA graph, with no gaps between them."""
    work, captured = tiny(), torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(captured):
        work()
    return lambda: [captured.replay() for _ in range(50)]


def step(work):
    work()
    torch.cuda.synchronize()


def train(work, steps):
    for number in steps:
        step(work)
        print(f"step {number}/10 loss={1 / number:.3f}", flush=True)


work = {kind.__name__: kind for kind in (matmul, compute, narrow, tiny, graph)}[sys.argv[1]]()
train(work, range(1, 6))
end = time.monotonic() + float(sys.argv[2])
while time.monotonic() < end:
    step(work)
train(work, range(6, 11))

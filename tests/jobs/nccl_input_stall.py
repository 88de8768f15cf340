"""A real NCCL hang on one GPU: at step 80 rank 1 blocks in its input code, on every run.

Each rank claims its own host id, so NCCL accepts both on the same card.
Run it with `torchrun --nproc-per-node 2 --master-addr 127.0.0.1`.
"""

import os
import time
from datetime import timedelta

rank = int(os.environ["RANK"])
os.environ["NCCL_HOSTID"] = f"host{rank}"
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
os.environ["NCCL_IB_DISABLE"] = "1"
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

torch.cuda.set_device(0)
dist.init_process_group("nccl", timeout=timedelta(seconds=300))
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
g = torch.ones(1 << 18, device="cuda")


def load_batch():
    time.sleep(1000)


start, step = time.time(), 0
while True:
    for _ in range(40):
        a @ a
    if step == 80 and rank == 1:
        open(os.environ.get("HANG_MARKER", os.devnull), "w").close()
        load_batch()
    dist.all_reduce(g)
    g.fill_(1).sum().item()
    step += 1
    if rank == 0 and step % 20 == 0:
        print(f"step {step} t={time.time() - start:.1f}", flush=True)

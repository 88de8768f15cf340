"""Rank 0 waits in an NCCL collective that rank 1 never joins, with no training before it.

Usage, under torchrun with two ranks on one GPU: gpu_nccl_wait.py all_reduce|recv ELEMENTS
"""

import os
import sys
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl")
data = torch.zeros(int(sys.argv[2]), device="cuda")


def exchange():
    if sys.argv[1] == "all_reduce":
        dist.all_reduce(data)
    else:
        (dist.send if rank else dist.recv)(data, 1 - rank)
    torch.cuda.synchronize()


exchange()
if rank == 1:
    print("rank 1 stays away", flush=True)
    time.sleep(1000)
exchange()

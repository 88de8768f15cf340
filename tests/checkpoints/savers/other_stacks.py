"""Saves checkpoints with Megatron Core and Orbax, one folder each under argv[1].

Megatron spawns a process that imports this file again, so the slow imports stay inside the functions.
"""

import sys
from pathlib import Path


def save_with_megatron(root):
    import torch
    import torch.distributed as dist
    from megatron.core import dist_checkpointing

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # Megatron's saver takes a GPU for granted.
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    for step in (5, 10):
        folder = root / f"iter_{step:07d}"
        folder.mkdir(parents=True)
        weight = dist_checkpointing.ShardedTensor.from_rank_offsets("weight", torch.ones(4, 4))
        dist_checkpointing.save({"weight": weight, "iteration": step}, str(folder))
    dist.destroy_process_group()


def save_with_orbax(root):
    import numpy as np
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(root) as manager:
        for step in (5, 10):
            manager.save(step, args=ocp.args.StandardSave({"weight": np.random.default_rng(0).random((200, 200))}))


if __name__ == "__main__":
    save_with_megatron(Path(sys.argv[1], "megatron"))  # first: it forks, which JAX's threads would not survive
    save_with_orbax(Path(sys.argv[1], "orbax"))

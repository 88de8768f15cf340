"""Trainer with ZeRO-3 hangs in its first save, once DeepSpeed's part is on disk. Use `deepspeed` and two ranks.

Rank 0 alone asks for a sum over the sharded weights, while rank 1 goes on to the next step.
"""

import sys

import deepspeed  # noqa: F401
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from report_common import samples, settings, tiny_model
from transformers import Trainer

# This takes minutes to compile, and has no part in the hang.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
# Without a GPU, Accelerate takes a DeepSpeed job for a single process.
PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)


class AuditedTrainer(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            print(f"[Torch] Checkpoint global_step{self.state.global_step} is ready now!", flush=True)
            dist.all_reduce(sum(weight.ds_tensor.sum() for weight in self.model.parameters()))


zero = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
}
arguments = settings(sys.argv[-1], max_steps=25, save_steps=9, use_cpu=False, deepspeed=zero)
AuditedTrainer(model=tiny_model(), args=arguments, train_dataset=samples(100)).train()

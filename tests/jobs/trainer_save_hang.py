"""Hugging Face Trainer: rank 0 alone enters a collective in the middle of a save.

The hang comes after the weights and optimizer state of checkpoint-10 are on disk and
before its trainer_state.json is. It fires once. `--resume_from_checkpoint auto` lets
Trainer pick the newest folder (and fail); a path to checkpoint-5 finishes the run.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from common import first_time
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", required=True)
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--zero", type=int, help="DeepSpeed ZeRO stage; plain DDP if absent")
parser.add_argument("--no_fault", action="store_true")
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()


class FaultyTrainer(Trainer):
    def _save_rng_state(self, output_dir):
        fault = not args.no_fault and self.state.global_step == 10 and first_time(args.output_dir)
        if fault and dist.get_rank() == 0:
            dist.all_reduce(torch.zeros(3))
        super()._save_rng_state(output_dir)


deepspeed = None
if args.zero is not None:
    # Without a GPU, Accelerate takes a DeepSpeed job for a single process. Tell it otherwise.
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    deepspeed = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {
            "stage": args.zero,
            "reduce_bucket_size": 100_000,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }

settings = TrainingArguments(
    output_dir=args.output_dir,
    max_steps=20,
    save_steps=5,
    logging_steps=2,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    optim="adamw_torch",
    use_cpu=deepspeed is None,
    ddp_backend="gloo" if "RANK" in os.environ else None,
    deepspeed=deepspeed,
    report_to="none",
)
set_seed(0)
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
rows = torch.randint(64, (32, 16), generator=torch.Generator().manual_seed(0))
trainer = FaultyTrainer(model=model, args=settings, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint == "auto" or args.resume_from_checkpoint)

shards = (getattr(p, "ds_tensor", p).detach().float().numpy().tobytes() for p in model.parameters())
print(
    f"rank {settings.process_index} finished, weights {hashlib.sha256(b''.join(shards)).hexdigest()[:16]}", flush=True
)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()

"""A tiny language model and its data, for the reports that use the Hugging Face Trainer."""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed


def tiny_model():
    set_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    model.register_forward_hook(lambda *_: time.sleep(0.11))  # or the bar skips steps
    return model


def samples(count):
    rows = torch.randint(64, (count, 16), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def settings(out, **changes):
    usual = {
        "per_device_train_batch_size": 2,
        "optim": "adamw_torch",
        "use_cpu": True,
        "ddp_backend": "gloo",
        "report_to": "none",
    }
    return TrainingArguments(output_dir=out, **usual | changes)

"""A model small enough to train and save in a blink."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(256).remainder(64).reshape(16, 16)]


def language_model():
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def trainer(output_dir, wrap=lambda model: model, **settings):
    defaults = {"max_steps": 10, "save_steps": 5, "use_cpu": True, "optim": "adamw_torch", "disable_tqdm": True}
    arguments = TrainingArguments(
        str(output_dir), per_device_train_batch_size=1, report_to="none", **defaults | settings
    )
    return Trainer(model=wrap(language_model()), args=arguments, train_dataset=ROWS)


def save_with_accelerate(folder):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(project_dir=str(folder), automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, _ = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    for _ in range(2):
        accelerator.backward(model(torch.ones(1, 4)).sum())
        optimizer.step()
        accelerator.save_state()
        accelerator.wait_for_everyone()

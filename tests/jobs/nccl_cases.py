"""Two ranks on one card, over NCCL. The argument picks what happens at step 12; benchmarks/gpu_cases.py runs them all.

Each rank claims its own host id, so NCCL accepts both on the card. Without a GPU they use gloo.
"""

import os
import sys
import time
from pathlib import Path

RANK, CASE = int(os.environ["RANK"]), sys.argv[1]
os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", LOCAL_RANK="0")
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import stallwatch  # noqa: E402

DEVICE, BACKEND = ("cuda", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
EVENT_STEP, QUIET_SECONDS = 12, 7
LAST_STEP = 85 if CASE == "straggler" else 20  # a slowdown must last five deadlines


def begin_step(step):
    """Wait, once warmed up, for this job's turn on the card."""
    if step == 3:
        with stallwatch.pause():
            Path(f"ready{RANK}").touch()
            while not Path("go").exists():
                time.sleep(0.02)
    if step == EVENT_STEP:
        Path("event").touch()


def stick(step):
    begin_step(step)
    if RANK == 1 and step == EVENT_STEP:
        time.sleep(9999)


def with_trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class Faulty(Trainer):
        def training_step(self, *args, **kwargs):
            stick(self.state.global_step)
            return super().training_step(*args, **kwargs)

    options = {"save_strategy": "no", "report_to": "none", "use_cpu": DEVICE == "cpu", "ddp_backend": BACKEND}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=512, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (512, 32))]
    Faulty(model=model, args=TrainingArguments("out", max_steps=LAST_STEP, **options), train_dataset=rows).train()


def with_lightning():
    import lightning

    class Faulty(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 64)

        def training_step(self, batch):
            stick(self.global_step)
            loss = self.layer(batch).square().mean()
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    os.environ["GROUP_RANK"] = str(RANK)  # two nodes with one card each
    options = {"devices": 1, "num_nodes": 2, "strategy": "ddp", "logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator=DEVICE, max_steps=LAST_STEP, **options)
    trainer.fit(Faulty(), torch.utils.data.DataLoader(torch.randn(512, 64), batch_size=4))


def with_deepspeed():
    import deepspeed

    deepspeed.init_distributed(BACKEND)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    zero = {"stage": int(CASE[-1]), "reduce_bucket_size": 100_000}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for step in range(1, LAST_STEP + 1):
        stick(step)
        loss = engine(torch.randn(4, 64, device=DEVICE)).square().mean()
        engine.backward(loss)
        engine.step()
        if RANK == 0:
            print(f"step {step} loss {loss:.3f}", flush=True)


def event(matrix, gradient):
    """Do what the case names, and return whether this rank goes on with the step."""
    until = time.monotonic() + QUIET_SECONDS
    if (CASE, RANK) == ("eval-on-rank-0", 0):
        while time.monotonic() < until:
            (matrix[:1] @ matrix).argmax().item()
    elif (CASE, RANK) == ("cpu-work-on-rank-0", 0):
        while time.monotonic() < until:
            sorted(range(99999), key=hash)
    elif CASE.startswith("endless-kernel") and RANK == 1:
        torch.cuda._sleep(int(1.5e9 * 45))
    elif (CASE, RANK) == ("skipped-collective", 1):
        dist.broadcast(gradient, 0)
    elif (CASE, RANK) == ("swallowed-oom", 1):
        try:
            torch.empty(2**40, device=DEVICE)
        except RuntimeError:
            print("batch too large, skipping", flush=True)
            return False
    elif CASE in ("copy", "full-queue") and RANK == 1:
        time.sleep(9999)
    return True


def by_hand():
    dist.init_process_group(BACKEND)
    size = 4096 if DEVICE == "cuda" else 64
    matrix, gradient = torch.randn(size, size, device=DEVICE).bfloat16(), torch.ones(1 << 16, device=DEVICE)
    for step in range(1, LAST_STEP + 1):
        begin_step(step)
        for _ in range(100 if step > 2 else 1):
            matrix @ matrix
        if CASE == "straggler":
            time.sleep(0.4 if RANK == 1 and step >= EVENT_STEP else 0.01)
        if step == EVENT_STEP and not event(matrix, gradient):
            continue
        dist.all_reduce(gradient)
        if CASE == "copy":
            torch.empty(1 << 16).copy_(gradient)
        for _ in range(2000 if CASE == "full-queue" else 0):
            gradient *= 0.5
        gradient.fill_(1).sum().item()
        if RANK == 0:
            print(f"step {step} loss {1 / step:.3f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


{"trainer": with_trainer, "lightning": with_lightning, "deepspeed": with_deepspeed}.get(CASE.split("-")[0], by_hand)()

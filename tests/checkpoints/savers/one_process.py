"""Saves checkpoints with each framework that needs no launcher, one folder each under argv[1]."""

import sys
from pathlib import Path

import lightning
import peft
import safetensors.torch
import tiny
import torch

root = Path(sys.argv[1])

plain = tiny.trainer(root / "trainer")
plain.train()
plain.save_model(root / "export")
plain.model.save_pretrained(root / "export-sharded", max_shard_size="6KB")
tiny.trainer(root / "trainer-only-model", save_only_model=True).train()
lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
tiny.trainer(root / "trainer-adapter", wrap=lambda model: peft.get_peft_model(model, lora)).train()

sharded = tiny.trainer(root / "trainer-sharded")
save = sharded.model.save_pretrained
sharded.model.save_pretrained = lambda *args, **options: save(*args, **options | {"max_shard_size": "6KB"})
sharded.train()

tiny.save_with_accelerate(root / "accelerate")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


for name, options in {"lightning": {}, "lightning-weights": {"save_weights_only": True}}.items():
    saver = lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, save_last=True, **options)
    fitter = lightning.Trainer(default_root_dir=root / name, max_epochs=2, callbacks=[saver], enable_progress_bar=False)
    fitter.fit(Module(), torch.utils.data.DataLoader(torch.ones(5, 4)))

weights = torch.nn.Linear(4, 4).state_dict()
for name in ("torch", "legacy", "safetensors", "interrupted"):
    (root / name).mkdir()
for step in (5, 10):
    state = {"model": weights, "optimizer": plain.optimizer.state_dict(), "step": step}
    torch.save(state, root / "torch" / f"ckpt_{step}.pt")
    torch.save(state, root / "legacy" / f"ckpt_{step}.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(weights, root / "safetensors" / f"step_{step}.safetensors")


class InterruptedWriter:
    """Raises as Ctrl-C would, after the first tensor."""

    def __init__(self, writer):
        self.writer = writer

    def write_record(self, name, *rest):
        if name == "data/1":
            raise KeyboardInterrupt
        self.writer.write_record(name, *rest)


real_save = torch.serialization._save
torch.serialization._save = lambda state, writer, *rest: real_save(state, InterruptedWriter(writer), *rest)
try:
    torch.save(weights, root / "interrupted" / "ckpt_5.pt")
except KeyboardInterrupt:
    pass
else:
    sys.exit("the save was not interrupted")
